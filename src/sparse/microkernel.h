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

// Calls Kernel<height, vectors>::run(arguments...).
template <template <int, int> class Kernel, int most_height = tile_height,
          int most_vectors = tile_vectors, class... Arguments>
PUMICE_INLINE void run_tile(std::int64_t height, std::int64_t vectors,
                            const Arguments&... arguments) {
  if constexpr (most_height > 1) {
    if (height < most_height) {
      return run_tile<Kernel, most_height - 1, most_vectors>(height, vectors, arguments...);
    }
  }
  if constexpr (most_vectors > 1) {
    if (vectors < most_vectors) {
      return run_tile<Kernel, most_height, most_vectors - 1>(height, vectors, arguments...);
    }
  }
  Kernel<most_height, most_vectors>::run(arguments...);
}

// How many of `left` rows the next tile takes. A tile of under four rows waits on its own sums, so
// the last two share what remains.
PUMICE_INLINE std::int64_t next_height(std::int64_t left) {
  if (left <= tile_height) return left;
  return smaller(tile_height, (left + 1) / 2);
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

// Visits one task's share of a weight: the lines of each panel of `group` that belong to some
// inputs. `visit` gets a line's offsets among packed and among strided weights, and its panel.
template <class Visit>
PUMICE_INLINE void for_each_weight_line(const ConvShape& shape, const StridedWeight& weight,
                                        std::int64_t group, std::int64_t first_input,
                                        const Visit& visit) {
  const std::int64_t end_input = smaller(first_input + conv_weight_block, shape.inputs);
  for_each_panel(shape, group, group + 1, [&](const Panel& panel) {
    const std::int64_t origin =
        (group * weight.group_stride) + (panel.output * weight.output_stride);
    for (std::int64_t tap = 0; tap < shape.taps; ++tap) {
      for (std::int64_t input = first_input; input < end_input; ++input) {
        visit((tap * shape.tap_size()) + panel.first_weight + (input * panel.vectors * lanes),
              origin + (tap * weight.tap_stride) + (input * weight.input_stride), panel);
      }
    }
  });
}

PUMICE_INLINE void prefetch_row(const void* rows, std::int64_t row, std::int64_t row_bytes) {
  const char* from = static_cast<const char*>(rows) + (row * row_bytes);
  for (std::int64_t byte = 0; byte < row_bytes; byte += 64) __builtin_prefetch(from + byte, 0, 2);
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

PUMICE_INLINE void narrow(void* to, DType dtype, std::int64_t offset, const float* from,
                          std::int64_t count) {
  with_format(dtype, [&]<class Format>(Format) {
    auto* stored = static_cast<Format::Storage*>(to) + offset;
    std::int64_t i = 0;
    for (; i + lanes <= count; i += lanes) Format::store(stored + i, load(from + i));
    for (; i < count; ++i) stored[i] = Format::encode(from[i]);
  });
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

PUMICE_INLINE std::int64_t row_of_column(const ConvTable& table, std::int64_t column) {
  return table.order == nullptr ? column : table.order[column];
}

struct Pair {
  std::int32_t input_row;
  std::int32_t column;
};

// A bit for each of `count` neighbours, up to 32. A row that the input lacks counts as missing.
PUMICE_INLINE std::uint32_t presence(const std::int32_t* rows, std::uint32_t count,
                                     std::uint32_t input_rows) {
  std::uint32_t bits = 0;
  for (std::uint32_t i = 0; i < count; ++i)
    bits |= (as_unsigned(rows[i]) < input_rows ? 1U : 0U) << i;
  return bits;
}

// Without BMI, counting zeros takes BSF, which AMD processors run from microcode.
PUMICE_INLINE int lowest_bit(std::uint64_t bits) {
#ifdef __POPCNT__
  return __builtin_popcountll(~bits & (bits - 1));
#else
  return __builtin_ctzll(bits);
#endif
}

// Lists the pairs among some columns of one line, and returns the list's end.
PUMICE_INLINE Pair* list_pairs(const ConvTable& table, std::int64_t line, std::int64_t begin,
                               std::int64_t end, std::uint32_t input_rows, Pair* pairs) {
  const std::int32_t* rows = table.neighbours + (line * table.columns);
  for (std::int64_t first = begin; first < end; first += 64) {
    std::uint64_t bits = 0;
    for (std::int64_t half = first; half < smaller(first + 64, end); half += 32) {
      const auto count = static_cast<std::uint32_t>(smaller(end - half, 32));
      bits |= std::uint64_t{presence(rows + half, count, input_rows)} << (half - first);
    }
    for (; bits != 0; bits &= bits - 1) {
      const std::int64_t column = first + lowest_bit(bits);
      *pairs++ = {.input_row = rows[column], .column = static_cast<std::int32_t>(column)};
    }
  }
  return pairs;
}

}  // namespace pumice::PUMICE_TARGET
