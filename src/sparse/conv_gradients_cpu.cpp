// The gradients of the weight and the bias. A tap's gradient is the sum over its pairs of the outer
// product of the input's row and the output gradient's, both read through pointers. Pairs are
// summed in short blocks, so rounding errors grow slowly.
#include "sparse/microkernel.h"

namespace pumice::PUMICE_TARGET {
namespace {

// The pairs that a tile sums before it adds to memory.
constexpr std::int64_t block_pairs = 64;
static_assert(block_pairs <= conv_staged_rows && 2 * block_pairs <= conv_tile_rows);

struct PairRows {
  const float* input;
  const float* gradient;
};

struct Block {
  PairRows rows[block_pairs];
  std::int64_t count;
};

template <int height, int vectors>
struct OuterProducts {
  [[gnu::noinline]] static void run(const Block& block, std::int64_t first_input,
                                    std::int64_t first_output, float* sums) {
    RegisterTile<height, vectors> tile;
    const PairRows* pair = block.rows;
    do {
      const float* input = pair->input + first_input;
      tile.add_product([&](int r) { return input[r]; }, pair->gradient + first_output);
    } while (++pair < block.rows + block.count);
    tile.add_to([&](int r) { return sums + (std::int64_t{r} * vectors * lanes); });
  }
};

// A tile reads the same few floats of every row. Rows that are a multiple of 512 bytes apart would
// crowd those into an eighth of the L1 cache.
PUMICE_INLINE bool reads_in_place(const ConvShape& shape, std::int64_t width) {
  return shape.dtype == DType::float32 && (shape.depthwise || width % 128 != 0);
}

// A vector may not reach past the end of a row.
PUMICE_INLINE bool reads_gradient_in_place(const ConvShape& shape) {
  return reads_in_place(shape, shape.output_width()) && shape.outputs % lanes == 0;
}

void locate_rows(const WeightGradientJob& job, const Pair* pairs, float* scratch, Block& block) {
  const ConvShape shape = job.shape;
  float* input_stage = scratch + (conv_tile_rows * shape.padded_width());
  for (std::int64_t i = 0; i < block.count; ++i) {
    PairRows& rows = block.rows[i];
    rows.input =
        input_row(shape, job.input, pairs[i].input_row, reads_in_place(shape, shape.input_width()),
                  input_stage + (i * conv_stage_width(shape.input_width())));
    const std::int64_t row = row_of_column(job.table, pairs[i].column);
    if (reads_gradient_in_place(shape)) {
      rows.gradient = static_cast<const float*>(job.grad_output) + (row * shape.output_width());
    } else {
      float* stage = scratch + (i * conv_stage_width(shape.padded_width()));
      widen_by_group(shape, stage, job.grad_output, shape.dtype, row);
      rows.gradient = stage;
    }
  }
}

// Meanwhile it fetches the rows of the pairs from `ahead` to `limit`.
void add_block(const WeightGradientJob& job, const Block& block, float* partial, const Pair* ahead,
               const Pair* limit) {
  const ConvShape shape = job.shape;
  const std::int64_t size = size_of(shape.dtype);
  const std::int64_t share =
      ceil_div(block_pairs, panel_count(shape) * ceil_div(shape.inputs, tile_height));
  for_each_panel(shape, 0, shape.groups, [&](const Panel& panel) {
    const std::int64_t first_output = reads_gradient_in_place(shape)
                                          ? (panel.group * shape.outputs) + panel.output
                                          : panel.first_sum;
    for (std::int64_t input = 0; input < shape.inputs;) {
      for (std::int64_t j = 0; j < share && ahead < limit; ++j, ++ahead) {
        prefetch_row(job.input, ahead->input_row, shape.input_width() * size);
        prefetch_row(job.grad_output, row_of_column(job.table, ahead->column),
                     shape.output_width() * size);
      }
      const std::int64_t height = next_height(shape.inputs - input);
      run_tile<OuterProducts>(height, panel.vectors, block, (panel.group * shape.inputs) + input,
                              first_output,
                              partial + panel.first_weight + (input * panel.vectors * lanes));
      input += height;
    }
  });
}

}  // namespace

void add_weight_gradient(const WeightGradientJob& job, std::int64_t line, std::int64_t first_column,
                         float* partial, float* scratch) {
  Pair pairs[conv_gradient_columns];
  const std::int64_t end_column = smaller(first_column + conv_gradient_columns, job.table.columns);
  const Pair* last = list_pairs(job.table, line, first_column, end_column, job.input_rows, pairs);
  for (const Pair* next = pairs; next < last;) {
    Block block;
    block.count = smaller(block_pairs, last - next);
    locate_rows(job, next, scratch, block);
    next += block.count;
    if (job.shape.depthwise) {
      for (std::int64_t i = 0; i < block.count; ++i) {
        const auto [input, gradient] = block.rows[i];
        add_elementwise_product(partial, input, gradient, job.shape.outputs);
      }
    } else {
      add_block(job, block, partial, next, next + smaller(block_pairs, last - next));
    }
  }
}

void unpack_weight_gradient(const ConvShape& shape, const float* partials, std::int64_t copies,
                            const StridedWeight& weight, std::int64_t group,
                            std::int64_t first_input) {
  const std::int64_t copy_size = shape.taps * shape.tap_size();
  with_format(shape.dtype, [&]<class Format>(Format) {
    auto* stored = static_cast<Format::Storage*>(weight.data);
    const std::int64_t stride = weight.output_stride;
    for_each_weight_line(shape, weight, group, first_input,
                         [&](std::int64_t from, std::int64_t to, const Panel& panel) {
                           typename Format::Storage rounded[panel_width];
                           for (std::int64_t i = 0; i < panel.vectors * lanes; i += lanes) {
                             Floats sum{};
                             for (std::int64_t copy = 0; copy < copies; ++copy) {
                               sum += load(partials + (copy * copy_size) + from + i);
                             }
                             Format::store(rounded + i, sum);
                           }
                           const std::int64_t count =
                               smaller(panel_width, shape.outputs - panel.output);
                           for (std::int64_t i = 0; i < count; ++i)
                             stored[to + (i * stride)] = rounded[i];
                         });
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
