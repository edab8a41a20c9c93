// What all three convolution passes share: panels of outputs, and access to rows by their numbers.
#pragma once

#include <cstdint>

#include "gemm/convert.h"
#include "gemm/tile.h"
#include "sparse/conv/jobs.h"

namespace pumice::PUMICE_TARGET {

// As many outputs of one group as a tile is wide. A tap's packed weights, or its partial gradient,
// are its panels one after another, each [inputs, vectors * lanes].
struct Panel {
  std::int64_t group;
  std::int64_t output;  // the first, within the group
  std::int64_t vectors;
  std::int64_t first_sum;
  std::int64_t first_weight;
};

template <class Visit>
PUMICE_INLINE void for_each_panel(const ConvShape& shape, std::int64_t first_group,
                                  std::int64_t end_group, const Visit& visit) {
  for (std::int64_t group = first_group; group < end_group; ++group) {
    for (std::int64_t output = 0; output < shape.outputs; output += panel_width) {
      const std::int64_t first_sum = (group * shape.padded_outputs()) + output;
      visit(Panel{.group = group,
                  .output = output,
                  .vectors = ceil_div(smaller(shape.outputs - output, panel_width), lanes),
                  .first_sum = first_sum,
                  .first_weight = first_sum * shape.inputs});
    }
  }
}

PUMICE_INLINE std::int64_t panel_count(const ConvShape& shape) {
  return shape.groups * ceil_div(shape.outputs, panel_width);
}

PUMICE_INLINE void prefetch_row(const void* rows, std::int64_t row, std::int64_t row_bytes) {
  const char* from = static_cast<const char*>(rows) + (row * row_bytes);
  for (std::int64_t byte = 0; byte < row_bytes; byte += 64) __builtin_prefetch(from + byte, 0, 2);
}

// Asks for a few rows of a list at each call, while earlier ones are being multiplied.
class RowFetcher {
 public:
  // A matrix of up to this size is in the L2 cache already, or soon will be.
  static constexpr std::int64_t cached_bytes = std::int64_t{1} << 20;

  PUMICE_INLINE RowFetcher(const void* matrix, std::int64_t rows, std::int64_t row_bytes,
                           std::int64_t share)
      : matrix_(matrix),
        row_bytes_(row_bytes),
        share_(rows * row_bytes > cached_bytes ? share : 0) {}

  PUMICE_INLINE void aim(const std::int32_t* rows, std::int64_t count) {
    next_ = rows;
    end_ = rows + count;
  }
  PUMICE_INLINE void operator()() {
    const std::int32_t* stop = next_ + smaller(share_, end_ - next_);
    for (const std::int32_t* row = next_; row < stop; ++row)
      prefetch_row(matrix_, *row, row_bytes_);
    next_ = stop;
  }

 private:
  const void* matrix_;
  std::int64_t row_bytes_;
  std::int64_t share_;
  const std::int32_t* next_ = nullptr;
  const std::int32_t* end_ = nullptr;
};

// Points at some rows of a matrix of floats.
template <class Float>
PUMICE_INLINE void point_at(Float** __restrict pointers, Float* matrix, std::int64_t width,
                            const std::int32_t* rows, std::int64_t count,
                            std::int32_t first_row = 0) {
  for (std::int64_t i = 0; i < count; ++i) {
    pointers[i] = matrix + (std::int64_t{rows[i] - first_row} * width);
  }
}

// An input row as floats: where it lies, or else widened into `stage`.
PUMICE_INLINE const float* input_row(const ConvShape& shape, const void* input, std::int64_t row,
                                     bool in_place, float* stage) {
  const std::int64_t width = shape.input_width();
  if (in_place) return static_cast<const float*>(input) + (row * width);
  widen(stage, element_at(input, shape.dtype, row * width), shape.dtype, width);
  return stage;
}

PUMICE_INLINE void widen_by_group(const ConvShape& shape, float* to, const void* from, DType dtype,
                                  std::int64_t row) {
  for (std::int64_t group = 0; group < shape.groups; ++group) {
    // Tiles compute on the padding too, and stray subnormals there would slow them.
    memset(to + ((group + 1) * shape.padded_outputs()) - conv_padding, 0,
           conv_padding * sizeof(float));
    widen(to + (group * shape.padded_outputs()),
          element_at(from, dtype, ((row * shape.groups) + group) * shape.outputs), dtype,
          shape.outputs);
  }
}

PUMICE_INLINE void add_elementwise_product(float* sums, const float* a, const float* b,
                                           std::int64_t count) {
  std::int64_t i = 0;
  for (; i + lanes <= count; i += lanes) {
    store(sums + i, fma(load(a + i), load(b + i), load(sums + i)));
  }
  for (; i < count; ++i) sums[i] = fma(a[i], b[i], sums[i]);
}

}  // namespace pumice::PUMICE_TARGET
