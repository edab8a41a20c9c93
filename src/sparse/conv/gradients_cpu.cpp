// The gradients of the weight and the bias. A tap's gradient is the sum over its pairs of the outer
// product of the input's row and the output gradient's, both read through pointers. Pairs are
// summed in short blocks, so rounding errors grow slowly.
#include "sparse/conv/microkernel.h"
#include "sparse/conv/pairs.h"

namespace pumice::PUMICE_TARGET {
namespace {

// The pairs that a tile sums before it adds to memory.
constexpr std::int64_t block_pairs = 64;
static_assert(block_pairs <= conv_staged_rows && 2 * block_pairs <= conv_tile_rows);

// Keeps the compiler from indexing with an offset for each row, which would use up the registers.
PUMICE_INLINE const float* opaque(const float* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

struct Block {
  const float* inputs[block_pairs];
  const float* gradients[block_pairs];
  std::int64_t count;
};

// One panel of a tap's gradient, and where its operands start within their rows.
struct PanelOperands {
  const Block* block;
  std::int64_t first_input;
  std::int64_t first_output;
  float* sums;
};

template <int height, int vectors>
struct OuterProducts {
  static PUMICE_INLINE void run(std::int64_t input, const PanelOperands& operands) {
    RegisterTile<height, vectors> tile;
    const Block& block = *operands.block;
    std::int64_t pair = 0;
    do {
      const float* inputs = opaque(block.inputs[pair] + operands.first_input + input);
      tile.add_product([&](int r) { return inputs[r]; },
                       block.gradients[pair] + operands.first_output);
    } while (++pair < block.count);
    tile.add_to([&](int r) { return operands.sums + ((input + r) * vectors * lanes); });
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

void locate_rows(const WeightGradientJob& job, const std::int32_t* input_rows,
                 const std::int32_t* output_rows, float* scratch, Block& block) {
  const ConvShape shape = job.shape;
  if (reads_in_place(shape, shape.input_width())) {
    point_at(block.inputs, static_cast<const float*>(job.input), shape.input_width(), input_rows,
             block.count);
  } else {
    float* stage = scratch + (conv_tile_rows * shape.padded_width());
    for (std::int64_t i = 0; i < block.count; ++i, stage += conv_stage_width(shape.input_width())) {
      block.inputs[i] = input_row(shape, job.input, input_rows[i], false, stage);
    }
  }
  if (reads_gradient_in_place(shape)) {
    point_at(block.gradients, static_cast<const float*>(job.grad_output), shape.output_width(),
             output_rows, block.count);
  } else {
    float* stage = scratch;
    for (std::int64_t i = 0; i < block.count;
         ++i, stage += conv_stage_width(shape.padded_width())) {
      widen_by_group(shape, stage, job.grad_output, shape.dtype, output_rows[i]);
      block.gradients[i] = stage;
    }
  }
}

struct Fetchers {
  RowFetcher inputs;
  RowFetcher gradients;

  PUMICE_INLINE void operator()() {
    inputs();
    gradients();
  }
};

Fetchers fetchers_for(const WeightGradientJob& job) {
  const ConvShape& shape = job.shape;
  const std::int64_t size = size_of(shape.dtype);
  const std::int64_t share =
      ceil_div(block_pairs, panel_count(shape) * ceil_div(shape.inputs, narrow_tile_height));
  return {{job.input, job.input_rows, shape.input_width() * size, share},
          {job.grad_output, job.table.columns, shape.output_width() * size, share}};
}

void add_block(const ConvShape& shape, const Block& block, float* partial, Fetchers& fetchers) {
  if (shape.depthwise) {
    for (std::int64_t i = 0; i < block.count; ++i) {
      add_elementwise_product(partial, block.inputs[i], block.gradients[i], shape.outputs);
    }
    return;
  }
  for_each_panel(shape, 0, shape.groups, [&](const Panel& panel) {
    const std::int64_t first_output = reads_gradient_in_place(shape)
                                          ? (panel.group * shape.outputs) + panel.output
                                          : panel.first_sum;
    run_tiles<OuterProducts>(shape.inputs, panel.vectors, fetchers,
                             PanelOperands{.block = &block,
                                           .first_input = panel.group * shape.inputs,
                                           .first_output = first_output,
                                           .sums = partial + panel.first_weight});
  });
}

}  // namespace

void add_weight_gradient(const WeightGradientJob& job, std::int64_t line, std::int64_t first_column,
                         float* partial, float* scratch) {
  Pairs<conv_gradient_columns> pairs;
  pairs.append(job.table, line, first_column,
               smaller(first_column + conv_gradient_columns, job.table.columns), job.input_rows);
  std::int32_t* output_rows = pairs.columns;
  if (const std::int32_t* order = job.table.order; order != nullptr) {
    for (std::int64_t i = 0; i < pairs.count; ++i) output_rows[i] = order[output_rows[i]];
  }
  Fetchers fetchers = fetchers_for(job);
  for (std::int64_t next = 0; next < pairs.count;) {
    Block block;
    block.count = smaller(block_pairs, pairs.count - next);
    locate_rows(job, pairs.input_rows + next, output_rows + next, scratch, block);
    next += block.count;
    const std::int64_t coming = smaller(block_pairs, pairs.count - next);
    fetchers.inputs.aim(pairs.input_rows + next, coming);
    fetchers.gradients.aim(output_rows + next, coming);
    add_block(job.shape, block, partial, fetchers);
  }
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
    with_format(sums_dtype, [&]<class Format>(Format) {
      narrow<Format>(static_cast<Format::Storage*>(sums) + first, total, length);
    });
  }
}

}  // namespace pumice::PUMICE_TARGET
