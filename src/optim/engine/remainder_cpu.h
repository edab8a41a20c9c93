// The CPU's loops for formats/remainder.h.
#pragma once

#include "formats/remainder.h"
#include "optim/engine/tile_cpu.h"

namespace pumice::PUMICE_TARGET {

// Adds the remainders to a tile of weights that were read as floats.
inline void join_tile(DType dtype, std::int8_t* remainders, TileSpan span, float* weights) {
  std::int8_t padded[optim::tile_size];
  const std::int8_t* bytes = TileAccess(remainders, nullptr, span, padded).read();
  prefetch<optim::tile_size>(bytes);
  with_half_format(dtype, [&]<class Format>(Format) {
#pragma GCC unroll 4
    for (int i = 0; i < optim::tile_size; i += lanes) {
      store(weights + i, WithRemainder<Format>::join(load(weights + i), load_widened(bytes + i)));
    }
  });
}

// `noise.next()` gives each vector's noise.
template <class Noise>
void split_tile(DType dtype, const float* weights, Noise noise, std::uint16_t* narrow,
                std::int8_t* remainders, TileSpan span) {
  std::int8_t padded[optim::tile_size];
  const TileAccess bytes(remainders, nullptr, span, padded);
  with_half_format(dtype, [&]<class Format>(Format) {
    for (int i = 0; i < optim::tile_size; i += 4 * lanes) {
      Ints rest[4];
      PUMICE_UNROLL
      for (int k = 0; k < 4; ++k) {
        const int at = i + (k * lanes);
        const auto parts = WithRemainder<Format>::split(load(weights + at), noise.next());
        Format::store_exact(narrow + at, parts.narrow);
        rest[k] = parts.remainder;
      }
      store_narrowed(bytes.elements() + i, rest);
    }
  });
  bytes.write_back();
}

}  // namespace pumice::PUMICE_TARGET
