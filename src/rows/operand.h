// Floating-point elements whose dtype is known only at run time.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "pumice/tensor.h"

namespace pumice::rows {

// An absent operand has no data.
struct Operand {
  void* data = nullptr;
  DType dtype = DType::float32;

  [[nodiscard]] PUMICE_INLINE int element_size() const { return dtype == DType::float32 ? 4 : 2; }
  [[nodiscard]] PUMICE_INLINE char* at(std::int64_t index) const {
    return static_cast<char*>(data) + (index * element_size());
  }
  [[nodiscard]] PUMICE_INLINE Operand from(std::int64_t index) const { return {at(index), dtype}; }
};

}  // namespace pumice::rows
