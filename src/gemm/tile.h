// The float32 register tile of dense products, attention and sparse convolution.
#pragma once

#include <cstdint>

#include "simd/generic.h"

namespace pumice::PUMICE_TARGET {

// A tile's sums, one line of its right operand and one broadcast value fill the registers.
constexpr int tile_height = 6;
#if defined(PUMICE_TARGET_AVX512) || defined(PUMICE_TARGET_NEON)
constexpr int tile_vectors = 4;
#else
constexpr int tile_vectors = 2;
#endif
// A narrower tile has room for more rows, and needs them to keep the arithmetic units busy.
constexpr int narrow_tile_height = 8;
constexpr std::int64_t panel_width = std::int64_t{tile_vectors} * lanes;

template <int height, int vectors>
struct RegisterTile {
  Floats sums[height][vectors] = {};

  // Adds the outer product of left(0), ..., left(height - 1) and the floats at `right`.
  template <class Left>
  PUMICE_INLINE void add_product(const Left& left, const float* right) {
    Floats line[vectors];
    PUMICE_UNROLL
    for (int v = 0; v < vectors; ++v) line[v] = load(right + (std::int64_t{v} * lanes));
    PUMICE_UNROLL
    for (int r = 0; r < height; ++r) {
      const auto factor = broadcast<Floats>(left(r));
      PUMICE_UNROLL
      for (int v = 0; v < vectors; ++v) sums[r][v] = fma(factor, line[v], sums[r][v]);
    }
  }

  template <class Row>
  PUMICE_INLINE void store_to(const Row& row) const {
    PUMICE_UNROLL
    for (int r = 0; r < height; ++r) {
      float* to = row(r);
      PUMICE_UNROLL
      for (int v = 0; v < vectors; ++v, to += lanes) store(to, sums[r][v]);
    }
  }

  template <class Row>
  PUMICE_INLINE void add_to(const Row& row) const {
    PUMICE_UNROLL
    for (int r = 0; r < height; ++r) {
      float* to = row(r);
      PUMICE_UNROLL
      for (int v = 0; v < vectors; ++v, to += lanes) store(to, load(to) + sums[r][v]);
    }
  }
};

// Calls `visit.operator()<count>()`, for a count from 1 to `most`.
template <int most, class Visit>
PUMICE_INLINE void with_count(std::int64_t count, const Visit& visit) {
  if constexpr (most > 1) {
    if (count < most) return with_count<most - 1>(count, visit);
  }
  visit.template operator()<most>();
}

// How many of `left` rows the next tile takes. A tile of under four rows waits on its own sums, so
// the last two share what remains.
PUMICE_INLINE std::int64_t next_height(std::int64_t left) {
  if (left <= tile_height) return left;
  return smaller(tile_height, (left + 1) / 2);
}

// Covers `count` rows with full tiles and then lower ones. For each it calls `between()`, and
// Kernel<height, vectors>::run(first row, arguments...).
template <template <int, int> class Kernel, int vectors, class Between, class... Arguments>
[[gnu::noinline, gnu::flatten]] void run_column_of_tiles(std::int64_t count, Between& between,
                                                         Arguments... arguments) {
  constexpr int height = vectors < tile_vectors ? narrow_tile_height : tile_height;
  std::int64_t row = 0;
  for (; count - row >= height + 3 || count - row == height; row += height) {
    between();
    Kernel<height, vectors>::run(row, arguments...);
  }
  while (row < count) {
    between();
    const std::int64_t low = next_height(count - row);
    with_count<tile_height>(low, [&]<int rows> { Kernel<rows, vectors>::run(row, arguments...); });
    row += low;
  }
}

template <template <int, int> class Kernel, class Between, class... Arguments>
PUMICE_INLINE void run_tiles(std::int64_t count, std::int64_t vectors, Between& between,
                             Arguments... arguments) {
  with_count<tile_vectors>(vectors, [&]<int width> {
    run_column_of_tiles<Kernel, width>(count, between, arguments...);
  });
}

}  // namespace pumice::PUMICE_TARGET
