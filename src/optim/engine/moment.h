// One moment of one tensor as it is stored, and its conversion from and to floats outside a step.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/dispatch.h"
#include "optim/engine/state_formats.h"
#include "pumice/tensor.h"

namespace pumice::optim {

// Values are in the weight's row-major order, whatever its strides.
struct Moment {
  Codec codec = Codec::float32;
  Buffer values;
  Buffer scales;
  // The elements that share a scale. In a format with a table it may be any power of two from
  // `tile_size` up, or 0 for the whole tensor.
  std::int64_t block_size = tile_size;
  // The values are in pinned host memory, although the weight is on a GPU.
  bool paged = false;
};

// `values` is float32, bfloat16 or float16. Encoding rounds stochastically, as the first step of
// the parameter with identity 0 does. A format with scales stores infinity and NaN as zero.
// The values of a relative mean are its ratios.
void encode_moment(std::string_view op, const Buffer& values, const Moment& moment, void* stream);
void decode_moment(std::string_view op, const Moment& moment, const Buffer& values, void* stream);

// Shifts any position to zero, for a scale that covers a whole tensor.
constexpr int whole_tensor_shift = 62;

// A checked moment, as kernels take it.
struct MomentEntry {
  void* values;
  float* scales;
  // A scale that spans several tiles must be known before any of them is written. A step's probe
  // finds it in the job's spare scales from this index on, and then trades it for the old one.
  std::int64_t first_spare;
  std::int64_t scale_count;
  int scale_shift;  // tile >> scale_shift indexes the scales
  Codec codec;
  std::uint8_t value_bits;
  bool is_relative;

  [[nodiscard]] PUMICE_INLINE bool is_coded() const { return codec != Codec::float32; }
  [[nodiscard]] PUMICE_INLINE bool has_wide_scales() const { return scale_shift > 0; }
  [[nodiscard]] PUMICE_INLINE float& scale_of(std::int64_t tile) const {
    return scales[tile >> scale_shift];
  }
};

// For a tensor of `count` elements on `device`.
MomentEntry checked_moment(std::string_view op, const Moment& moment, std::int64_t count,
                           Device device, bool allows_wide_scales = true);
void check_encodes(std::string_view op, const Moment& moment);

struct MomentJob {
  Operand values;
  MomentEntry moment;
  std::int64_t count;
  std::uint64_t noise_key;
  bool encodes;
  static constexpr std::int64_t first_chunk = 0;
};

}  // namespace pumice::optim

namespace pumice {
PUMICE_DECLARE_KERNEL(void convert_moment(const optim::MomentJob& job, Stream stream))
}  // namespace pumice
