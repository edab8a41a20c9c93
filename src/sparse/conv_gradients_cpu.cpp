// The gradients of the weight and the bias. A tap's gradient is the sum over its pairs of the outer
// product of the input's row and the output gradient's, both read through pointers. Pairs are
// summed in short blocks, so rounding errors grow slowly.
#include "sparse/microkernel.h"

namespace pumice::PUMICE_TARGET {
namespace {

struct PairRows {
  const float* input;
  const float* gradient;
};

struct Place {
  std::int64_t first_input;
  std::int64_t first_output;
  float* sums;
  std::int64_t sums_stride;
};

template <int height, int vectors>
struct OuterProducts {
  [[gnu::noinline]] static void run(const PairRows* pair, std::int64_t count, const Place& place) {
    RegisterTile<height, vectors> tile;
    const PairRows* end = pair + count;
    do {
      const float* input = pair->input + place.first_input;
      tile.add_product([&](int r) { return input[r]; }, pair->gradient + place.first_output);
    } while (++pair < end);
    tile.add_to([&](int r) { return place.sums + (r * place.sums_stride); });
  }
};

PUMICE_INLINE void prefetch(const void* rows, std::int64_t row, std::int64_t bytes) {
  const char* from = static_cast<const char*>(rows) + (row * bytes);
  for (std::int64_t byte = 0; byte < bytes; byte += 64) __builtin_prefetch(from + byte, 0, 2);
}

}  // namespace

void add_weight_gradient(const WeightGradientJob& job, std::int64_t line, std::int64_t first_column,
                         float* partial, float* scratch) {
  const ConvShape shape = job.shape;
  Pair pairs[conv_gradient_columns];
  const std::int64_t end_column = smaller(first_column + conv_gradient_columns, job.table.columns);
  const Pair* last = list_pairs(job.table, line, first_column, end_column, job.input_rows, pairs);

  // A vector may not reach past the end of a row.
  const bool in_place = shape.dtype == DType::float32 && shape.outputs % lanes == 0;
  const std::int64_t group_width = in_place ? shape.outputs : shape.padded_outputs();
  float* input_stage = scratch + (conv_tile_rows * shape.padded_width());
  const std::int64_t stage_width = round_up(shape.input_width(), conv_padding);
  const std::int64_t block_pairs = 48;
  const std::int64_t tiles =
      shape.groups * ceil_div(shape.outputs, panel_width) * ceil_div(shape.inputs, tile_height);
  const std::int64_t share = ceil_div(block_pairs, tiles);

  for (const Pair* block = pairs; block < last; block += block_pairs) {
    const std::int64_t count = smaller(block_pairs, last - block);
    PairRows rows[conv_staged_rows];
    for (std::int64_t i = 0; i < count; ++i) {
      rows[i].input =
          input_row(shape, job.input, block[i].input_row, input_stage + (i * stage_width));
      const std::int64_t row = row_of_column(job.table, block[i].column);
      if (in_place) {
        rows[i].gradient =
            static_cast<const float*>(job.grad_output) + (row * shape.output_width());
      } else {
        float* stage = scratch + (i * shape.padded_width());
        widen_by_group(shape, stage, job.grad_output, shape.dtype, row);
        rows[i].gradient = stage;
      }
    }
    if (shape.depthwise) {
      for (std::int64_t i = 0; i < count; ++i) {
        add_elementwise_product(partial, rows[i].input, rows[i].gradient, shape.outputs);
      }
      continue;
    }
    const Pair* ahead = block + count;
    const Pair* limit = ahead + smaller(last - ahead, block_pairs);
    for (std::int64_t group = 0; group < shape.groups; ++group) {
      for (std::int64_t output = 0; output < shape.outputs; output += panel_width) {
        const std::int64_t vectors = panel_vectors(shape.outputs, output);
        for (std::int64_t input = 0; input < shape.inputs;) {
          for (std::int64_t j = 0; j < share && ahead < limit; ++j, ++ahead) {
            prefetch(job.input, ahead->input_row, shape.input_width() * element_size(shape.dtype));
            prefetch(job.grad_output, row_of_column(job.table, ahead->column),
                     shape.output_width() * element_size(shape.dtype));
          }
          const std::int64_t height = next_height(shape.inputs - input);
          const std::int64_t channel = (group * shape.inputs) + input;
          const PairRows* first = rows;
          run_tile<OuterProducts>(
              height, vectors, first, count,
              Place{.first_input = channel,
                    .first_output = (group * group_width) + output,
                    .sums = partial + (channel * shape.padded_outputs()) + output,
                    .sums_stride = shape.padded_outputs()});
          input += height;
        }
      }
    }
  }
}

void unpack_weight_gradient(const ConvShape& shape, const float* partials, std::int64_t copies,
                            const StridedWeight& weight, std::int64_t group,
                            std::int64_t first_input) {
  const std::int64_t end_input = smaller(first_input + conv_weight_block, shape.inputs);
  with_format(shape.dtype, [&]<class Format>(Format) {
    using Storage = typename Format::Storage;
    for (std::int64_t output = 0; output < shape.outputs; output += lanes) {
      const std::int64_t count = smaller(lanes, shape.outputs - output);
      Storage* target = static_cast<Storage*>(weight.data) + (group * weight.group_stride) +
                        (output * weight.output_stride);
      for (std::int64_t tap = 0; tap < shape.taps; ++tap) {
        for (std::int64_t input = first_input; input < end_input; ++input) {
          const float* from = partials + (tap * shape.tap_size()) +
                              (((group * shape.inputs) + input) * shape.padded_outputs()) + output;
          Floats sum{};
          for (std::int64_t copy = 0; copy < copies; ++copy) {
            sum += load(from + (copy * shape.taps * shape.tap_size()));
          }
          Storage rounded[lanes];
          Format::store(rounded, sum);
          Storage* to = target + (tap * weight.tap_stride) + (input * weight.input_stride);
          for (std::int64_t i = 0; i < count; ++i) to[i * weight.output_stride] = rounded[i];
        }
      }
    }
  });
}

void sum_rows(const void* rows, DType dtype, std::int64_t count, std::int64_t width, void* sums,
              DType sums_dtype) {
  constexpr std::int64_t piece = 256;
  for (std::int64_t first = 0; first < width; first += piece) {
    const std::int64_t length = smaller(piece, width - first);
    float total[piece] = {};
    float values[piece] = {};
    for (std::int64_t row = 0; row < count; ++row) {
      widen(values, element_at(rows, dtype, (row * width) + first), dtype, length);
      for (std::int64_t i = 0; i < length; i += lanes)
        store(total + i, load(total + i) + load(values + i));
    }
    narrow(sums, sums_dtype, first, total, length);
  }
}

}  // namespace pumice::PUMICE_TARGET
