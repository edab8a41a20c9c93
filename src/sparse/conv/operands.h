// What all three convolution passes share: panels of outputs, and rows made ready for tiles.
#pragma once

#include <cstdint>

#include "gemm/convert.h"
#include "gemm/gathered.h"
#include "sparse/conv/jobs.h"

namespace pumice::PUMICE_TARGET {

PUMICE_INLINE std::int64_t row_of_column(const ConvTable& table, std::int64_t column) {
  return table.order == nullptr ? column : table.order[column];
}

PUMICE_INLINE const std::int32_t* entries_at(const ConvTable& table, std::int64_t line,
                                             std::int64_t column) {
  return table.neighbours + (line * table.columns) + column;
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

// A caller's contiguous matrix.
struct Features {
  // Up to this size it is soon in the cache, and prefetching its rows would only cost.
  static constexpr std::int64_t cached_bytes = std::int64_t{1} << 15;

  const void* data;
  DType dtype;
  std::int64_t count;
  std::int64_t width;

  [[nodiscard]] PUMICE_INLINE std::int64_t row_bytes() const {
    return width * (dtype == DType::float32 ? 4 : 2);
  }
  [[nodiscard]] PUMICE_INLINE bool is_cached() const { return count * row_bytes() <= cached_bytes; }
  [[nodiscard]] PUMICE_INLINE ListedRows rows(const std::int32_t* numbers) const {
    return {.matrix = data, .row_bytes = row_bytes(), .numbers = numbers};
  }

  // The vector at that element. It may reach into the next rows, and past the last it has zeros.
  template <class Format>
  [[nodiscard]] PUMICE_INLINE Floats vector_at(std::int64_t element) const {
    const auto* from = static_cast<const Format::Storage*>(data) + element;
    const std::int64_t left = (count * width) - element;
    if (left >= lanes) [[likely]]
      return Format::load(from);
    typename Format::Storage last[lanes] = {};
    for (std::int64_t i = 0; i < left; ++i) last[i] = from[i];
    return Format::load(last);
  }
};

// Copies the first `length` values of some rows to `stage` as floats, in whole vectors.
PUMICE_INLINE void stage_floats(float* stage, std::int64_t stage_width, const Features features,
                                const std::int32_t* rows, std::int64_t count, std::int64_t length) {
  with_format(features.dtype, [=]<class Format>(Format) {
    for (std::int64_t i = 0; i < count; ++i) {
      for (std::int64_t at = 0; at < length; at += lanes) {
        store(stage + (i * stage_width) + at,
              features.vector_at<Format>((rows[i] * features.width) + at));
      }
    }
  });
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
