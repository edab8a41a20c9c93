// Products of float32 matrices that are in the cache already, on one thread and with no packing.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace pumice::PUMICE_TARGET {

struct Matrix {
  float* data;
  std::int64_t stride;

  [[nodiscard]] PUMICE_INLINE float* row(std::int64_t index) const {
    return data + (index * stride);
  }
  [[nodiscard]] PUMICE_INLINE Matrix from(std::int64_t first_row, std::int64_t column) const {
    return {row(first_row) + column, stride};
  }
};

// Columns are read and written in whole vectors.
struct SmallProduct {
  Matrix output, left, right;
  std::int64_t rows, columns, depth;
  bool left_is_transposed = false;
  bool accumulate = false;
};

void multiply_small(const SmallProduct& product);

}  // namespace pumice::PUMICE_TARGET
