// Products in float32 arithmetic. A run of a panel is [depth, width] floats.
#pragma once

#include "gemm/stage.h"
#include "gemm/tile.h"

namespace pumice::PUMICE_TARGET {

// The tile's height must divide the left panel's width, which is whole vectors. So it is not that
// of gemm/tile.h, though it has as many sums.
constexpr int product_tile_height = tile_height * tile_vectors / 3;
constexpr int left_panel_width = lanes > product_tile_height ? lanes : product_tile_height;

// The output is computed in blocks, each one task. These sizes are multiples of every panel's.
constexpr std::int64_t block_rows = 128;
constexpr std::int64_t block_columns = 96;

struct FloatPanels {
  static constexpr bool is_exact = true;
  static constexpr int vectors = 3;
  // A right panel's share of a step stays in the L1 cache.
  static constexpr std::int64_t runs_a_step = 1;
  static constexpr std::int64_t words_a_run = run_length;

  // Packs the vector of lines at `line` into a panel `width` wide.
  static PUMICE_INLINE void pack(float* to, std::int64_t width, const Stage& stage,
                                 std::int64_t line, std::int64_t depth, Fetcher& fetcher) {
    for (std::int64_t k = 0; k < depth; k += 4) {
      fetcher();
      PUMICE_UNROLL
      for (int i = 0; i < 4; ++i) store(to + ((k + i) * width), stage.at(k + i, line));
    }
  }

  // Adds to a tile of a block's sums.
  template <int used_vectors>
  static PUMICE_INLINE void add_tile(float* sums, const float* left, const float* right,
                                     std::int64_t depth) {
    RegisterTile<product_tile_height, used_vectors> tile;
    for (std::int64_t k = 0; k < depth; ++k) {
      tile.add_product([left](int row) { return left[row]; }, right);
      left += left_panel_width;
      right += std::int64_t{vectors} * lanes;
    }
    tile.add_to([sums](int row) { return sums + (row * block_columns); });
  }
};

}  // namespace pumice::PUMICE_TARGET
