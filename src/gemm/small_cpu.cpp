#include "gemm/small.h"

#include "gemm/tile.h"

namespace pumice::PUMICE_TARGET {
namespace {

template <int height, int vectors>
struct SmallTile {
  static PUMICE_INLINE void run(std::int64_t first_row, const SmallProduct* product,
                                std::int64_t column) {
    RegisterTile<height, vectors> tile;
    const std::int64_t stride = product->left.stride;
    const std::int64_t right_stride = product->right.stride;
    const std::int64_t depth = product->depth;
    const float* right = product->right.data + column;
    if (product->left_is_transposed) {
      const float* left = product->left.data + first_row;
#pragma GCC unroll 2
      for (std::int64_t k = 0; k < depth; ++k, left += stride, right += right_stride) {
        tile.add_product([left](int row) { return left[row]; }, right);
      }
    } else {
      const float* left = product->left.row(first_row);
#pragma GCC unroll 2
      for (std::int64_t k = 0; k < depth; ++k, right += right_stride) {
        tile.add_product([=](int row) { return left[(row * stride) + k]; }, right);
      }
    }
    const auto row_at = [to = product->output.from(first_row, column)](int row) {
      return to.row(row);
    };
    if (product->accumulate) {
      tile.add_to(row_at);
    } else {
      tile.store_to(row_at);
    }
  }
};

}  // namespace

void multiply_small(const SmallProduct& product) {
  auto nothing = [] {};
  for (std::int64_t column = 0; column < product.columns; column += panel_width) {
    run_tiles<SmallTile>(product.rows, ceil_div(product.columns - column, lanes), nothing, &product,
                         column);
  }
}

}  // namespace pumice::PUMICE_TARGET
