// Gradients into 8 bits, and weights into and out of 24, outside a step.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/dispatch.h"
#include "optim/engine/moment.h"

namespace pumice::optim {

// Stores a gradient in the tapered code, or with `adds` its sum with what is stored, rounding
// stochastically by `noise_key`. A tile that is not finite gets a scale of NaN. A step and the
// norms read the result as `Encoding::tapered`, and `decode_moment` gives its values.
void pack_gradient(std::string_view op, const TensorView& gradient, const Buffer& codes,
                   const Buffer& scales, bool adds, std::uint64_t noise_key, void* stream);

// Between float32 values and a 16-bit weight with its remainders (formats/remainder.h). The values
// and the remainders are in the weight's row-major order. Splitting rounds to the nearest 24 bits.
void split_weight(std::string_view op, const Buffer& values, const TensorView& weight,
                  const Buffer& remainders, void* stream);
void join_weight(std::string_view op, const TensorView& weight, const Buffer& remainders,
                 const Buffer& values, void* stream);

std::int8_t* checked_remainders(std::string_view op, const TensorView& weight,
                                const Buffer& remainders);

struct PackJob {
  Operand gradient;
  Strides layout;
  MomentEntry packed;
  std::int64_t count;
  std::uint64_t noise_key;
  bool adds;
  static constexpr std::int64_t first_chunk = 0;
};

struct RemainderJob {
  Operand weight;
  Strides layout;
  std::int8_t* remainders;
  float* values;
  std::int64_t count;
  bool splits;
  static constexpr std::int64_t first_chunk = 0;
};

}  // namespace pumice::optim

namespace pumice {
PUMICE_DECLARE_KERNEL(void pack_tiles(const optim::PackJob& job, Stream stream))
PUMICE_DECLARE_KERNEL(void convert_weight(const optim::RemainderJob& job, Stream stream))
}  // namespace pumice
