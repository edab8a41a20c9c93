// The output of a tile of rows, by either algorithm. Input rows are read through pointers; 16-bit
// ones are widened a few at a time. Sums are float32 and are rounded once.
#include "sparse/microkernel.h"

namespace pumice::PUMICE_TARGET {
namespace {

// The taps whose pairs or pointers are listed at one time.
constexpr std::int64_t batch_taps = 32;
// The pairs that meet each panel of weights in turn, while their rows are in the L1 cache.
constexpr std::int64_t block_pairs = 48;
static_assert(batch_taps * tile_height <= conv_staged_rows &&
              block_pairs + tile_height <= conv_staged_rows);

// For each of `taps` taps in turn: tile_height rows, and the weights that they meet.
struct Operands {
  const float* const* rows;
  const float* const* weights;
  std::int64_t taps;
  float* const* sums;
};

template <int height, int vectors>
struct Multiply {
  [[gnu::noinline]] static void run(const Operands& operands, const Panel& panel,
                                    std::int64_t inputs) {
    RegisterTile<height, vectors> tile;
    const std::int64_t first = panel.group * inputs;
    std::int64_t tap = 0;
    do {
      const float* rows[height];
      PUMICE_UNROLL
      for (int r = 0; r < height; ++r) rows[r] = operands.rows[(tap * tile_height) + r];
      const float* weights = operands.weights[tap] + panel.first_weight;
      std::int64_t i = first;
      do {
        tile.add_product([&](int r) { return rows[r][i]; }, weights);
        weights += std::int64_t{vectors} * lanes;
      } while (++i < first + inputs);
    } while (++tap < operands.taps);
    tile.add_to(
        [sums = operands.sums, offset = panel.first_sum](int r) { return sums[r] + offset; });
  }
};

class Tile {
 public:
  Tile(const ConvJob& job, std::int64_t first_column, float* scratch)
      : job_(job),
        shape_(job.shape),
        begin_(first_column),
        end_(smaller(first_column + conv_tile_rows, job.table.columns)),
        sums_(scratch),
        stage_(scratch + (conv_tile_rows * shape_.padded_width())),
        stage_width_(conv_stage_width(shape_.input_width())),
        prefetches_a_tile_(ceil_div(tile_height, panel_count(shape_))) {}

  void run_pair_lists() const {
    start(begin_, end_);
    for (std::int64_t first = 0; first < job_.table.taps; first += batch_taps) {
      const std::int64_t lines = smaller(batch_taps, job_.table.taps - first);
      Pair pairs[batch_taps * conv_tile_rows];
      Pair* starts[batch_taps + 1] = {pairs};
      for (std::int64_t i = 0; i < lines; ++i) {
        prefetch_line(first + i + 2);
        starts[i + 1] = list_pairs(job_.table, first + i, begin_, end_, job_.input_rows, starts[i]);
      }
      for (std::int64_t i = 0; i < lines; ++i) {
        prefetch_output(first + i);
        for (const Pair* block = starts[i]; block < starts[i + 1];) {
          const std::int64_t left = starts[i + 1] - block;
          const std::int64_t count = left < block_pairs + tile_height ? left : block_pairs;
          add_pairs(block, count, weights_of(first + i), starts[lines]);
          block += count;
        }
      }
    }
    finish(begin_, end_);
  }

  void run_implicitly() const {
    for (std::int64_t column = begin_; column < end_;) {
      const std::int64_t height = next_height(end_ - column);
      start(column, column + height);
      for (std::int64_t line = 0; line < job_.table.taps;) line = add_taps(column, height, line);
      finish(column, column + height);
      column += height;
    }
  }

 private:
  [[nodiscard]] float* sums_of(std::int64_t column) const {
    return sums_ + ((column - begin_) * shape_.padded_width());
  }
  [[nodiscard]] const float* weights_of(std::int64_t line) const {
    const std::int64_t tap = job_.table.first_tap + (line * job_.table.tap_step);
    return job_.packed_weight + (tap * shape_.tap_size());
  }
  [[nodiscard]] const float* input_of(std::int64_t row, std::int64_t place) const {
    return input_row(shape_, job_.input, row, shape_.dtype == DType::float32,
                     stage_ + (place * stage_width_));
  }

  // The lines are too many streams for the processor to follow.
  void prefetch_line(std::int64_t line) const {
    if (line >= job_.table.taps) return;
    prefetch_row(job_.table.neighbours + (line * job_.table.columns) + begin_, 0,
                 (end_ - begin_) * std::int64_t{sizeof(std::int32_t)});
  }

  // Each line fetches its share of the rows that `finish` will write.
  void prefetch_output(std::int64_t line) const {
    const std::int64_t share = ceil_div(conv_tile_rows, job_.table.taps);
    const std::int64_t first = begin_ + (line * share);
    for (std::int64_t column = first; column < smaller(first + share, end_); ++column) {
      prefetch_row(job_.output, row_of_column(job_.table, column),
                   shape_.output_width() * size_of(job_.output_dtype));
    }
  }

  void start(std::int64_t begin, std::int64_t end) const {
    if (job_.carried == nullptr && job_.bias == nullptr) {
      memset(sums_of(begin), 0, (end - begin) * shape_.padded_width() * sizeof(float));
      return;
    }
    for (std::int64_t column = begin; column < end; ++column) {
      if (job_.carried == nullptr) {
        widen_by_group(shape_, sums_of(column), job_.bias, shape_.dtype, 0);
      } else {
        widen_by_group(shape_, sums_of(column), job_.carried, DType::float32,
                       row_of_column(job_.table, column));
      }
    }
  }

  void finish(std::int64_t begin, std::int64_t end) const {
    for (std::int64_t column = begin; column < end; ++column) {
      const std::int64_t row = row_of_column(job_.table, column);
      for (std::int64_t group = 0; group < shape_.groups; ++group) {
        narrow(job_.output, job_.output_dtype, ((row * shape_.groups) + group) * shape_.outputs,
               sums_of(column) + (group * shape_.padded_outputs()), shape_.outputs);
      }
    }
  }

  // Pairs up to `last` come later, and their rows are fetched meanwhile.
  void add_pairs(const Pair* pairs, std::int64_t count, const float* weights,
                 const Pair* last) const {
    const float* rows[block_pairs + tile_height];
    float* sums[block_pairs + tile_height];
    for (std::int64_t i = 0; i < count; ++i) {
      rows[i] = input_of(pairs[i].input_row, i);
      sums[i] = sums_of(pairs[i].column);
    }
    if (shape_.depthwise) {
      for (std::int64_t i = 0; i < count; ++i) {
        add_elementwise_product(sums[i], rows[i], weights, shape_.outputs);
      }
      return;
    }
    const std::int64_t row_bytes = shape_.input_width() * size_of(shape_.dtype);
    const Pair* ahead = pairs + count;
    const Pair* limit = ahead + smaller(last - ahead, block_pairs);
    for_each_panel(shape_, 0, shape_.groups, [&](const Panel& panel) {
      for (std::int64_t i = 0; i < count;) {
        for (std::int64_t j = 0; j < prefetches_a_tile_ && ahead < limit; ++j, ++ahead) {
          prefetch_row(job_.input, ahead->input_row, row_bytes);
        }
        const std::int64_t height = next_height(count - i);
        const Operands operands{.rows = rows + i, .weights = &weights, .taps = 1, .sums = sums + i};
        run_tile<Multiply>(height, panel.vectors, operands, panel, shape_.inputs);
        i += height;
      }
    });
  }

  // Takes lines from `line` on, until a batch of them has a neighbour for any of these columns.
  // Returns the next line.
  [[nodiscard]] std::int64_t add_taps(std::int64_t column, std::int64_t height,
                                      std::int64_t line) const {
    const float* zeros = stage_ + (conv_staged_rows * stage_width_);
    const float* rows[batch_taps * tile_height];
    const float* weights[batch_taps];
    std::int64_t taps = 0;
    for (; line < job_.table.taps && taps < batch_taps; ++line) {
      const std::int32_t* neighbours = job_.table.neighbours + (line * job_.table.columns) + column;
      bool any = false;
      for (std::int64_t r = 0; r < height; ++r) {
        const std::int64_t place = (taps * tile_height) + r;
        const bool present = as_unsigned(neighbours[r]) < job_.input_rows;
        rows[place] = present ? input_of(neighbours[r], place) : zeros;
        any |= present;
      }
      if (any) weights[taps++] = weights_of(line);
    }
    float* sums[tile_height];
    for (std::int64_t r = 0; r < height; ++r) sums[r] = sums_of(column + r);
    if (shape_.depthwise) {
      for (std::int64_t tap = 0; tap < taps; ++tap) {
        for (std::int64_t r = 0; r < height; ++r) {
          add_elementwise_product(sums[r], rows[(tap * tile_height) + r], weights[tap],
                                  shape_.outputs);
        }
      }
    } else if (taps > 0) {
      const Operands operands{.rows = rows, .weights = weights, .taps = taps, .sums = sums};
      for_each_panel(shape_, 0, shape_.groups, [&](const Panel& panel) {
        run_tile<Multiply>(height, panel.vectors, operands, panel, shape_.inputs);
      });
    }
    return line;
  }

  const ConvJob& job_;
  ConvShape shape_;
  std::int64_t begin_;
  std::int64_t end_;
  float* sums_;
  float* stage_;
  std::int64_t stage_width_;
  std::int64_t prefetches_a_tile_;
};

}  // namespace

void pack_weight(const ConvShape& shape, const StridedWeight& weight, float* packed,
                 std::int64_t group, std::int64_t first_input) {
  with_format(shape.dtype, [&]<class Format>(Format) {
    const auto* stored = static_cast<const Format::Storage*>(weight.data);
    const std::int64_t stride = weight.output_stride;
    for_each_weight_line(shape, weight, group, first_input,
                         [&](std::int64_t to, std::int64_t from, const Panel& panel) {
                           const std::int64_t width = panel.vectors * lanes;
                           const std::int64_t count = smaller(width, shape.outputs - panel.output);
                           for (std::int64_t i = 0; i < count; ++i)
                             packed[to + i] = Format::decode(stored[from + (i * stride)]);
                           for (std::int64_t i = count; i < width; ++i) packed[to + i] = 0;
                         });
  });
}

void convolve_pair_lists(const ConvJob& job, std::int64_t first_column, float* scratch) {
  Tile(job, first_column, scratch).run_pair_lists();
}

void convolve_implicitly(const ConvJob& job, std::int64_t first_column, float* scratch) {
  Tile(job, first_column, scratch).run_implicitly();
}

}  // namespace pumice::PUMICE_TARGET
