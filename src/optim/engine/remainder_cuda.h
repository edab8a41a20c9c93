// A warp's loops for formats/remainder.h.
#pragma once

#include "formats/remainder.h"
#include "optim/engine/tile_cuda.h"

namespace pumice::PUMICE_TARGET {

// Adds the remainders to weights that were read as floats.
PUMICE_DEVICE_INLINE void join_tile(DType dtype, const std::int8_t* remainders, TileSpan span,
                                    float (&weights)[lane_elements]) {
  RawElements bytes;
  bytes.load(remainders, 1, nullptr, span);
  with_half_format(dtype, [&](auto format) {
    PUMICE_UNROLL
    for (int e = 0; e < lane_elements; ++e) {
      weights[e] = WithRemainder<decltype(format)>::join(weights[e], bytes.get<std::int8_t>(e));
    }
  });
}

// Stores the remainders, and leaves the 16-bit values in `weights`.
template <class Noise>
PUMICE_DEVICE_INLINE void split_tile(DType dtype, float (&weights)[lane_elements], Noise&& noise,
                                     std::int8_t* remainders, TileSpan span) {
  RawElements bytes;
  with_half_format(dtype, [&](auto format) {
    PUMICE_UNROLL
    for (int e = 0; e < lane_elements; ++e) {
      const auto parts = WithRemainder<decltype(format)>::split(weights[e], noise(e));
      weights[e] = parts.narrow;
      bytes.set(e, static_cast<std::int8_t>(parts.remainder));
    }
  });
  bytes.store<1>(remainders, nullptr, span);
}

}  // namespace pumice::PUMICE_TARGET
