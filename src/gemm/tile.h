// The register tile of dense products, attention and sparse convolution. Its sums are float32.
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

struct FloatProducts {
  using Word = float;

  static PUMICE_INLINE Floats spread(Word word) { return broadcast<Floats>(word); }
  static PUMICE_INLINE Floats add(Floats a, Floats b, Floats sum) { return fma(a, b, sum); }
};

#ifdef PUMICE_TARGET_AVX512
// Each 32-bit word holds two bfloat16 values, which are successive terms of a sum. The products are
// exact, but subnormal operands and sums count as zero.
struct Bfloat16Products {
  using Word = std::int32_t;

  static PUMICE_INLINE Floats spread(Word word) { return bit_cast<Floats>(broadcast<Ints>(word)); }
  // In assembly, so that the rest of this target runs on processors without the instruction.
  static PUMICE_INLINE Floats add(Floats a, Floats b, Floats sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }
};
#endif

template <int height, int vectors, class Products = FloatProducts>
struct RegisterTile {
  Floats sums[height][vectors] = {};

  // Adds the outer product of left(0), ..., left(height - 1) and the words at `right`.
  template <class Left>
  PUMICE_INLINE void add_product(const Left& left, const float* right) {
    Floats line[vectors];
    PUMICE_UNROLL
    for (int v = 0; v < vectors; ++v) line[v] = load(right + (std::int64_t{v} * lanes));
    PUMICE_UNROLL
    for (int r = 0; r < height; ++r) {
      const Floats factor = Products::spread(left(r));
      PUMICE_UNROLL
      for (int v = 0; v < vectors; ++v) sums[r][v] = Products::add(factor, line[v], sums[r][v]);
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
