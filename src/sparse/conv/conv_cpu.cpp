// The output of a tile of rows, by either algorithm. Input rows are read through pointers; 16-bit
// ones are widened a few at a time. Sums are float32 and are rounded once.
#include "sparse/conv/microkernel.h"
#include "sparse/conv/pairs.h"

namespace pumice::PUMICE_TARGET {
namespace {

// The taps whose pairs or pointers are listed at one time.
constexpr std::int64_t batch_taps = 32;
// The pairs that meet each panel of weights in turn, while their rows are in the L1 cache.
constexpr std::int64_t block_pairs = 48;
static_assert(batch_taps * tile_height <= conv_staged_rows &&
              block_pairs + tile_height <= conv_staged_rows);

template <int height, int vectors>
PUMICE_INLINE void add_tap(RegisterTile<height, vectors>& tile, const float* const* input_rows,
                           const float* weights, std::int64_t first_input, std::int64_t inputs) {
  const float* rows[height];
  PUMICE_UNROLL
  for (int r = 0; r < height; ++r) rows[r] = input_rows[r];
  std::int64_t i = first_input;
  do {
    tile.add_product([&](int r) { return rows[r][i]; }, weights);
    weights += std::int64_t{vectors} * lanes;
  } while (++i < first_input + inputs);
}

// Pairs of one tap, against one panel of its weights.
struct PairOperands {
  const float* const* rows;
  float* const* sums;
  const float* weights;
  std::int64_t first_input;
  std::int64_t inputs;
  std::int64_t first_sum;
};

template <int height, int vectors>
struct MultiplyPairs {
  static PUMICE_INLINE void run(std::int64_t first, const PairOperands& operands) {
    RegisterTile<height, vectors> tile;
    add_tap(tile, operands.rows + first, operands.weights, operands.first_input, operands.inputs);
    tile.add_to([&](int r) { return operands.sums[first + r] + operands.first_sum; });
  }
};

// For each of `taps` taps in turn: tile_height rows, and the weights that they meet.
struct TapOperands {
  const float* const* rows;
  const float* const* weights;
  std::int64_t taps;
  float* const* sums;
};

template <int height, int vectors>
[[gnu::noinline]] void multiply_taps(const TapOperands& operands, const Panel& panel,
                                     std::int64_t inputs) {
  RegisterTile<height, vectors> tile;
  std::int64_t tap = 0;
  do {
    add_tap(tile, operands.rows + (tap * tile_height), operands.weights[tap] + panel.first_weight,
            panel.group * inputs, inputs);
  } while (++tap < operands.taps);
  tile.add_to([sums = operands.sums, offset = panel.first_sum](int r) { return sums[r] + offset; });
}

using TilePairs = Pairs<batch_taps * conv_tile_rows>;

class Tile {
 public:
  Tile(const ConvJob& job, std::int64_t first_column, float* scratch)
      : job_(job),
        shape_(job.shape),
        begin_(first_column),
        end_(smaller(first_column + job.tile_rows, job.table.columns)),
        sums_(scratch),
        stage_(scratch + (conv_tile_rows * shape_.padded_width())),
        stage_width_(conv_stage_width(shape_.input_width())) {}

  void run_pair_lists() const {
    start(begin_, end_);
    RowFetcher fetcher(job_.input, job_.input_rows, shape_.input_width() * size_of(shape_.dtype),
                       ceil_div(narrow_tile_height, panel_count(shape_)));
    for (std::int64_t first = 0; first < job_.table.taps; first += batch_taps) {
      const std::int64_t lines = smaller(batch_taps, job_.table.taps - first);
      TilePairs pairs;
      std::int64_t ends[batch_taps];
      for (std::int64_t i = 0; i < lines; ++i) {
        pairs.append(job_.table, first + i, begin_, end_, job_.input_rows);
        ends[i] = pairs.count;
      }
      for (std::int64_t i = 0, next = 0; i < lines; ++i) {
        prefetch_output(first + i);
        prefetch_for_next_tile(first + i);
        while (next < ends[i]) {
          const std::int64_t left = ends[i] - next;
          const std::int64_t count = left < block_pairs + tile_height ? left : block_pairs;
          fetcher.aim(pairs.input_rows + next + count,
                      smaller(pairs.count - next - count, block_pairs));
          add_pairs(pairs, next, count, weights_of(first + i), fetcher);
          next += count;
        }
      }
    }
    finish(begin_, end_);
  }

  void run_implicitly() const {
    memset(zeros(), 0, stage_width_ * sizeof(float));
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
  [[nodiscard]] float* zeros() const { return stage_ + (conv_staged_rows * stage_width_); }
  [[nodiscard]] const float* weights_of(std::int64_t line) const {
    const std::int64_t tap = job_.table.first_tap + (line * job_.table.tap_step);
    return job_.packed_weight + (tap * shape_.tap_size());
  }
  [[nodiscard]] const float* input_of(std::int64_t row, std::int64_t place) const {
    return input_row(shape_, job_.input, row, shape_.dtype == DType::float32,
                     stage_ + (place * stage_width_));
  }

  // The lines are too many streams for the processor to follow. A thread usually takes the next
  // tile too.
  void prefetch_for_next_tile(std::int64_t line) const {
    prefetch_row(
        job_.table.neighbours + (line * job_.table.columns) + end_, 0,
        smaller(job_.tile_rows, job_.table.columns - end_) * std::int64_t{sizeof(std::int32_t)});
  }

  // Each line fetches its share of the rows that `finish` will write.
  void prefetch_output(std::int64_t line) const {
    const std::int64_t share = ceil_div(job_.tile_rows, job_.table.taps);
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
    with_format(job_.output_dtype, [&, shape = shape_, table = job_.table]<class Format>(Format) {
      auto* output = static_cast<Format::Storage*>(job_.output);
      const float* sums = sums_of(begin);
      for (std::int64_t column = begin; column < end; ++column) {
        auto* row = output + (row_of_column(table, column) * shape.output_width());
        for (std::int64_t group = 0; group < shape.groups; ++group) {
          narrow<Format>(row + (group * shape.outputs), sums, shape.outputs);
          sums += shape.padded_outputs();
        }
      }
    });
  }

  void add_pairs(const TilePairs& pairs, std::int64_t first, std::int64_t count,
                 const float* weights, RowFetcher& fetcher) const {
    const float* rows[block_pairs + tile_height];
    float* sums[block_pairs + tile_height];
    point_at(sums, sums_, shape_.padded_width(), pairs.columns + first, count,
             static_cast<std::int32_t>(begin_));
    if (shape_.dtype == DType::float32) {
      point_at(rows, static_cast<const float*>(job_.input), shape_.input_width(),
               pairs.input_rows + first, count);
    } else {
      for (std::int64_t i = 0; i < count; ++i) rows[i] = input_of(pairs.input_rows[first + i], i);
    }
    if (shape_.depthwise) {
      for (std::int64_t i = 0; i < count; ++i) {
        add_elementwise_product(sums[i], rows[i], weights, shape_.outputs);
      }
      return;
    }
    for_each_panel(shape_, 0, shape_.groups, [&](const Panel& panel) {
      run_tiles<MultiplyPairs>(count, panel.vectors, fetcher,
                               PairOperands{.rows = rows,
                                            .sums = sums,
                                            .weights = weights + panel.first_weight,
                                            .first_input = panel.group * shape_.inputs,
                                            .inputs = shape_.inputs,
                                            .first_sum = panel.first_sum});
    });
  }

  // Takes lines from `line` on, until a batch of them has a neighbour for any of these columns.
  // Returns the next line.
  [[nodiscard]] std::int64_t add_taps(std::int64_t column, std::int64_t height,
                                      std::int64_t line) const {
    const float* rows[batch_taps * tile_height];
    const float* weights[batch_taps];
    std::int64_t taps = 0;
    for (; line < job_.table.taps && taps < batch_taps; ++line) {
      const std::int32_t* neighbours = job_.table.neighbours + (line * job_.table.columns) + column;
      bool any = false;
      for (std::int64_t r = 0; r < height; ++r) {
        const std::int64_t place = (taps * tile_height) + r;
        const bool present = as_unsigned(neighbours[r]) < job_.input_rows;
        rows[place] = present ? input_of(neighbours[r], place) : zeros();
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
      const TapOperands operands{.rows = rows, .weights = weights, .taps = taps, .sums = sums};
      for_each_panel(shape_, 0, shape_.groups, [&](const Panel& panel) {
        with_count<tile_height>(height, [&]<int tall> {
          with_count<tile_vectors>(panel.vectors, [&]<int wide> {
            multiply_taps<tall, wide>(operands, panel, shape_.inputs);
          });
        });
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
};

}  // namespace

void convolve_pair_lists(const ConvJob& job, std::int64_t first_column, float* scratch) {
  Tile(job, first_column, scratch).run_pair_lists();
}

void convolve_implicitly(const ConvJob& job, std::int64_t first_column, float* scratch) {
  Tile(job, first_column, scratch).run_implicitly();
}

}  // namespace pumice::PUMICE_TARGET
