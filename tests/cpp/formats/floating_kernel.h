// A test kernel that applies one operation of a floating format to a whole array.
#pragma once

#include <cstdint>

#include "core/dispatch.h"

namespace pumice {

enum class FormatOperation : std::uint8_t { nearest, stochastic, load, store, store_exact };

// By lane, `load` means decode and either store means encode.
// `count` is a multiple of every vector width.
struct FormatCall {
  DType dtype;
  FormatOperation operation;
  bool by_vector;
  const void* from;
  const std::uint32_t* noise;
  void* to;
  int count;
};

PUMICE_DECLARE_KERNEL(void apply_format(const FormatCall& call))

}  // namespace pumice
