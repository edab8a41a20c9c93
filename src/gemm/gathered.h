// Products whose operands' rows lie anywhere, on the calling thread. Each adds to float32 sums that
// are from one to tile_vectors vectors wide.
//
// Operands are 32-bit words: floats, or what words_for_bfloat16 gives.
#pragma once

#include <cstdint>

#include "gemm/job.h"
#include "gemm/tile.h"

namespace pumice::PUMICE_TARGET {

// Some rows of a matrix, by their numbers.
struct ListedRows {
  const void* matrix;
  std::int64_t row_bytes;
  const std::int32_t* numbers;

  [[nodiscard]] PUMICE_INLINE const void* at(std::int64_t i) const {
    return static_cast<const char*>(matrix) + (numbers[i] * row_bytes);
  }
  [[nodiscard]] PUMICE_INLINE ListedRows from_word(std::int64_t word) const {
    return {static_cast<const char*>(matrix) + (4 * word), row_bytes, numbers};
  }
};

// Into the L2 cache.
PUMICE_INLINE void prefetch_bytes(const void* from, std::int64_t count) {
  for (std::int64_t byte = 0; byte < count; byte += 64) {
    __builtin_prefetch(static_cast<const char*>(from) + byte, 0, 2);
  }
}

// Asks for `share` rows of a list at each call, while earlier ones are being multiplied.
struct RowFetcher {
  ListedRows rows;
  std::int64_t left;
  std::int64_t share;

  PUMICE_INLINE void operator()() {
    const std::int64_t count = smaller(share, left);
    for (std::int64_t i = 0; i < count; ++i) prefetch_bytes(rows.at(i), rows.row_bytes);
    rows.numbers += count;
    left -= count;
  }
};

// Row sum_rows[i] of the sums gains row i of `left` times `right`.
struct RowProducts {
  ListedRows left;
  const float* right;  // [depth, vectors * lanes]
  float* sums;
  std::int64_t sums_stride;
  const std::int32_t* sum_rows;
  std::int64_t rows;
  std::int64_t depth;
  std::int64_t vectors;
  gemm::Words words;
  // With each row, this much of one of these is prefetched.
  ListedRows coming;
  std::int64_t coming_bytes;
};

// The sums of up to tile_height rows gain several such products of floats, and stay in registers
// meanwhile.
struct ChainedProducts {
  const float* const* lefts;  // [terms, tile_height]
  std::int64_t first_left;
  const float* const* rights;  // [terms], each [depth, vectors * lanes]
  std::int64_t first_right;
  std::int64_t terms;
  float* sums;
  std::int64_t sums_stride;
  std::int64_t rows;
  std::int64_t depth;
  std::int64_t vectors;
};

// The sums gain the outer product of lefts[i] and rights[i], for each term i.
struct OuterProducts {
  const float* const* lefts;
  std::int64_t first_left;
  const float* const* rights;
  std::int64_t first_right;
  std::int64_t terms;
  float* sums;  // [rows, vectors * lanes]
  std::int64_t rows;
  std::int64_t vectors;
  bool in_words;  // bfloat16 pairs, or else floats
};

// About how many rows of an outer product's sums a tile takes.
PUMICE_INLINE constexpr int outer_tile_height(std::int64_t vectors) {
  if (vectors == 1 && lanes == 16) return 2 * narrow_tile_height;
  return vectors < tile_vectors ? narrow_tile_height : tile_height;
}

// Makes a row of words from each two rows of bfloat16 values, so that they are one term of an outer
// product. An odd last row gets zeros. It writes whole vectors.
void interleave_rows(float* words, std::int64_t stride, ListedRows rows, std::int64_t count);

// There is at least one term, and one word of depth.
void add_row_products(const RowProducts& products);
void add_chained_products(const ChainedProducts& products);
// Calls both fetchers before each tile.
void add_outer_products(const OuterProducts& products, RowFetcher (&fetchers)[2]);

}  // namespace pumice::PUMICE_TARGET
