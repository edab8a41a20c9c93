// The register tile that all three convolution passes share, and access to rows of any dtype.
#pragma once

#include <cstdint>

#include "formats/floating.h"
#include "sparse/conv_jobs.h"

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

PUMICE_INLINE const void* element_at(const void* data, DType dtype, std::int64_t offset) {
  return static_cast<const char*>(data) + (offset * size_of(dtype));
}

PUMICE_INLINE void widen(float* to, const void* from, DType dtype, std::int64_t count) {
  with_format(dtype, [&]<class Format>(Format) {
    const auto* stored = static_cast<const Format::Storage*>(from);
    std::int64_t i = 0;
    for (; i + lanes <= count; i += lanes) store(to + i, Format::load(stored + i));
    for (; i < count; ++i) to[i] = Format::decode(stored[i]);
  });
}

template <class Format>
PUMICE_INLINE void narrow(typename Format::Storage* to, const float* from, std::int64_t count) {
  std::int64_t i = 0;
  for (; i + lanes <= count; i += lanes) Format::store(to + i, load(from + i));
  for (; i < count; ++i) to[i] = Format::encode(from[i]);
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
