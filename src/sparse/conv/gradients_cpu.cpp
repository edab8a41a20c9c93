// The gradients of the weight and the bias. A tap's gradient is the sum over its pairs of the outer
// product of the input's row and the output gradient's, both read through pointers. Pairs are
// summed in short blocks, so rounding errors grow slowly.
#include "sparse/conv/operands.h"
#include "sparse/maps/pairs.h"

namespace pumice::PUMICE_TARGET {
namespace {

// The pairs that a tile sums before it adds to memory.
constexpr std::int64_t block_pairs = 64;
static_assert(block_pairs <= conv_staged_rows && 3 * block_pairs <= conv_tile_rows);

// One side of a block's outer products.
class Operand {
 public:
  // Tiles read `length` values of each row. Those past its end go to sums that nobody reads.
  Operand(const WeightGradientJob& job, const Features& features, std::int64_t length, float* stage)
      : features_(features),
        length_(length),
        stage_(stage),
        stage_width_(conv_stage_width(features.width)),
        in_words_(job.in_words),
        // A tile reads the same few floats of every row. Rows that are a multiple of 512 bytes
        // apart would crowd those into an eighth of the L1 cache.
        in_place_(features.dtype == DType::float32 && length == features.width &&
                  (job.shape.depthwise || length % 128 != 0)) {
    for (std::int64_t i = 0; !in_place_ && i < block_pairs; ++i)
      terms_[i] = stage + (i * stage_width_);
  }

  const float* const* terms_of(const std::int32_t* rows, std::int64_t count) {
    if (in_words_) {
      interleave_rows(stage_, stage_width_, features_.rows(rows), count);
    } else if (in_place_) {
      const auto* matrix = static_cast<const float*>(features_.data);
      const std::int64_t width = features_.width;
      for (std::int64_t i = 0; i < count; ++i) terms_[i] = matrix + (rows[i] * width);
    } else {
      stage_floats(stage_, stage_width_, features_, rows, count, length_);
    }
    return terms_;
  }

  // What to ask for while `tiles` tiles run.
  [[nodiscard]] RowFetcher fetcher(const std::int32_t* rows, std::int64_t count,
                                   std::int64_t tiles) const {
    return {features_.rows(rows), features_.is_cached() ? 0 : count, ceil_div(count, tiles)};
  }

 private:
  Features features_;
  std::int64_t length_;
  float* stage_;
  std::int64_t stage_width_;
  bool in_words_;
  bool in_place_;
  const float* terms_[block_pairs];
};

}  // namespace

void add_weight_gradient(const WeightGradientJob& job, std::int64_t line, std::int64_t first_column,
                         float* partial, float* scratch) {
  Pairs<conv_gradient_columns> pairs;
  const std::int64_t columns = smaller(conv_gradient_columns, job.table.columns - first_column);
  pairs.append(entries_at(job.table, line, first_column), columns, first_column, job.input_rows);
  std::int32_t* output_rows = pairs.columns;
  if (const std::int32_t* order = job.table.order; order != nullptr) {
    for (std::int64_t i = 0; i < pairs.count; ++i) output_rows[i] = order[output_rows[i]];
  }
  // A thread usually takes the next line too, so each block asks for a part of that.
  const std::int32_t* next_line = entries_at(job.table, (line + 1) % job.table.taps, first_column);
  const std::int64_t entries_a_pair = columns / (pairs.count + 1);

  const ConvShape shape = job.shape;
  const std::int64_t overhang =
      shape.depthwise ? 0 : round_up(shape.outputs, lanes) - shape.outputs;
  Operand inputs(job, {job.input, shape.dtype, job.input_rows, shape.input_width()},
                 shape.input_width(), scratch + (conv_tile_rows * shape.padded_width()));
  Operand gradients(job, {job.grad_output, shape.dtype, job.table.columns, shape.output_width()},
                    shape.output_width() + overhang, scratch);
  std::int64_t tiles = 0;
  for_each_panel(shape, 0, shape.groups, [&](const Panel& panel) {
    tiles += ceil_div(shape.inputs, outer_tile_height(panel.vectors));
  });

  for (std::int64_t next = 0; next < pairs.count;) {
    const std::int64_t count = smaller(block_pairs, pairs.count - next);
    const float* const* lefts = inputs.terms_of(pairs.rows + next, count);
    const float* const* rights = gradients.terms_of(output_rows + next, count);
    prefetch_bytes(next_line + (next * entries_a_pair), count * entries_a_pair * 4);
    next += count;
    if (shape.depthwise) {
      for (std::int64_t i = 0; i < count; ++i) {
        add_elementwise_product(partial, lefts[i], rights[i], shape.outputs);
      }
      continue;
    }
    const std::int64_t coming = smaller(block_pairs, pairs.count - next);
    RowFetcher fetchers[] = {inputs.fetcher(pairs.rows + next, coming, tiles),
                             gradients.fetcher(output_rows + next, coming, tiles)};
    for_each_panel(shape, 0, shape.groups, [&](const Panel& panel) {
      add_outer_products({.lefts = lefts,
                          .first_left = panel.group * shape.inputs,
                          .rights = rights,
                          .first_right = (panel.group * shape.outputs) + panel.output,
                          .terms = job.in_words ? (count + 1) / 2 : count,
                          .sums = partial + panel.first_weight,
                          .rows = shape.inputs,
                          .vectors = panel.vectors,
                          .in_words = job.in_words},
                         fetchers);
    });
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
