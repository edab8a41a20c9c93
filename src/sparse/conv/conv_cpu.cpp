// The output of a tile of rows, by either algorithm. Input rows are read where they lie, but for
// 16-bit ones that must be widened, a few at a time. Sums are float32 and are rounded once.
#include "sparse/conv/integer_errors.h"
#include "sparse/conv/operands.h"
#include "sparse/maps/pairs.h"

namespace pumice::PUMICE_TARGET {
namespace {

// The taps whose pairs or pointers are listed at one time.
constexpr std::int64_t batch_taps = 32;
// The pairs that meet each panel of weights in turn, while their rows are in the L1 cache.
constexpr std::int64_t block_pairs = 48;
static_assert(batch_taps * tile_height <= conv_staged_rows &&
              block_pairs + tile_height <= conv_staged_rows);

// Rows are asked for this many pairs before they are multiplied.
constexpr std::int64_t pairs_ahead = 48;

struct Counting {
  std::int32_t numbers[block_pairs + tile_height]{};
  constexpr Counting() {
    for (std::int32_t i = 0; i < block_pairs + tile_height; ++i) numbers[i] = i;
  }
};

using TilePairs = Pairs<(batch_taps * conv_tile_rows) + pairs_ahead>;

// What a tile multiplies.
struct Operands {
  ConvShape shape;  // of the packed weight
  const float* weight;
  Features input;
  gemm::Words words;
};

class Tile {
 public:
  Tile(const ConvJob& job, std::int64_t first_column, float* scratch)
      : Tile(job, first_column, scratch,
             {.shape = job.packed_shape(),
              .weight = job.packed_weight,
              .input = {job.input, job.shape.dtype, job.input_rows, job.shape.input_width()},
              .words = job.in_words ? gemm::Words::bfloat16_pairs : gemm::Words::floats}) {}

  Tile(const ConvJob& job, std::int64_t first_column, float* scratch, const Operands& operands)
      : job_(job),
        shape_(operands.shape),
        weight_(operands.weight),
        input_(operands.input),
        words_(operands.words),
        output_{job.output, job.output_dtype, job.table.columns, job.output_stride},
        begin_(first_column),
        end_(smaller(first_column + job.tile_rows, job.table.columns)),
        sums_(scratch),
        stage_(scratch + (conv_tile_rows * shape_.padded_width())),
        stage_width_(conv_stage_width(input_.width)),
        output_share_(ceil_div(job.tile_rows, job.table.taps)),
        bytes_a_panel_(round_up(ceil_div(input_.row_bytes(), panel_count(shape_)), 64)) {}

  void run_pair_lists() const {
    sum_pair_lists(nullptr);
    finish(begin_, end_);
  }

  // Returns whether the sums were accurate enough to store.
  [[nodiscard]] bool try_integers(const IntegerOperands& integers) const {
    IntegerErrors errors(integers);
    sum_pair_lists(&errors);
    if (!errors.are_negligible(sums_, end_ - begin_)) return false;
    finish(begin_, end_);
    return true;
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
  void sum_pair_lists(IntegerErrors* errors) const {
    start(begin_, end_);
    // With one panel of weights, no row is read twice.
    const std::int64_t most_pairs =
        reads_in_place() && panel_count(shape_) == 1 ? conv_tile_rows : block_pairs;
    for (std::int64_t first = 0; first < job_.table.taps; first += batch_taps) {
      const std::int64_t lines = smaller(batch_taps, job_.table.taps - first);
      TilePairs pairs;
      std::int64_t ends[batch_taps];
      for (std::int64_t i = 0; i < lines; ++i) {
        pairs.append(entries_at(job_.table, first + i, begin_), end_ - begin_, 0, job_.input_rows);
        ends[i] = pairs.count;
      }
      memset(pairs.rows + pairs.count, 0, pairs_ahead * sizeof(std::int32_t));
      for (std::int64_t i = 0, next = 0; i < lines; ++i) {
        if (!output_.is_cached()) prefetch_output(first + i);
        prefetch_for_next_tile(first + i);
        while (next < ends[i]) {
          const std::int64_t left = ends[i] - next;
          const std::int64_t count = left < most_pairs + tile_height ? left : most_pairs;
          add_pairs(pairs.rows + next, pairs.columns + next, count, weights_of(first + i));
          if (errors != nullptr)
            errors->add(tap_of(first + i), pairs.rows + next, pairs.columns + next, count);
          next += count;
        }
      }
    }
  }

  [[nodiscard]] float* sums_of(std::int64_t column) const {
    return sums_ + ((column - begin_) * shape_.padded_width());
  }
  [[nodiscard]] float* zeros() const { return stage_ + (conv_staged_rows * stage_width_); }
  [[nodiscard]] std::int64_t tap_of(std::int64_t line) const {
    return job_.table.first_tap + (line * job_.table.tap_step);
  }
  [[nodiscard]] const float* weights_of(std::int64_t line) const {
    return weight_ + (tap_of(line) * shape_.tap_size());
  }
  [[nodiscard]] bool reads_in_place() const {
    return shape_.dtype == DType::float32 || words_ != gemm::Words::floats;
  }
  [[nodiscard]] const float* input_of(std::int32_t row, std::int64_t place) const {
    if (reads_in_place()) return static_cast<const float*>(input_.data) + (row * input_.width);
    float* staged = stage_ + (place * stage_width_);
    stage_floats(staged, stage_width_, input_, &row, 1, input_.width);
    return staged;
  }

  // The lines are too many streams for the processor to follow. A thread usually takes the next
  // tile too.
  void prefetch_for_next_tile(std::int64_t line) const {
    prefetch_bytes(
        entries_at(job_.table, line, end_),
        smaller(job_.tile_rows, job_.table.columns - end_) * std::int64_t{sizeof(std::int32_t)});
  }

  // Each line fetches its share of the rows that `finish` will write.
  void prefetch_output(std::int64_t line) const {
    const std::int64_t first = begin_ + (line * output_share_);
    const std::int64_t bytes = output_.row_bytes();
    for (std::int64_t column = first; column < smaller(first + output_share_, end_); ++column) {
      prefetch_bytes(
          static_cast<const char*>(output_.data) + (row_of_column(job_.table, column) * bytes),
          bytes);
    }
  }

  void widen_by_group(float* to, const void* from, DType dtype, std::int64_t row) const {
    for (std::int64_t group = 0; group < shape_.groups; ++group) {
      widen(to + (group * shape_.padded_outputs()),
            element_at(from, dtype, ((row * shape_.groups) + group) * shape_.outputs), dtype,
            shape_.outputs);
    }
  }

  void start(std::int64_t begin, std::int64_t end) const {
    const std::int64_t width = shape_.padded_width();
    float* first = sums_of(begin);
    const bool repeats_bias = job_.carried == nullptr && job_.bias != nullptr;
    memset(first, 0, (repeats_bias ? 1 : end - begin) * width * sizeof(float));
    if (repeats_bias) {
      widen_by_group(first, job_.bias, shape_.dtype, 0);
      for (std::int64_t at = 0; at < width; at += lanes) {
        const Floats bias = load(first + at);
        for (std::int64_t row = 1; row < end - begin; ++row)
          store(first + (row * width) + at, bias);
      }
    }
    for (std::int64_t column = begin; job_.carried != nullptr && column < end; ++column) {
      widen_by_group(sums_of(column), job_.carried, DType::float32,
                     row_of_column(job_.table, column));
    }
  }

  void finish(std::int64_t begin, std::int64_t end) const {
    // `max` gives its second operand if that is a NaN.
    const float least = job_.relu ? 0 : -__builtin_inff();
    with_format(job_.output_dtype, [&, shape = shape_, table = job_.table]<class Format>(Format) {
      auto* output = static_cast<Format::Storage*>(job_.output);
      const float* sums = sums_of(begin);
      for (std::int64_t column = begin; column < end; ++column) {
        auto* to = output + (row_of_column(table, column) * output_.width);
        for (std::int64_t group = 0; group < shape.groups; ++group) {
          std::int64_t i = 0;
          for (; i + lanes <= shape.outputs; i += lanes) {
            Format::store(to + i, max(broadcast<Floats>(least), load(sums + i)));
          }
          for (; i < shape.outputs; ++i) to[i] = Format::encode(max(least, sums[i]));
          to += shape.outputs;
          sums += shape.padded_outputs();
        }
      }
    });
  }

  // `columns` count from the tile's first.
  void add_pairs(const std::int32_t* input_rows, const std::int32_t* columns, std::int64_t count,
                 const float* weights) const {
    ListedRows rows = input_.rows(input_rows);
    if (!reads_in_place()) {
      static constexpr Counting counting;
      stage_floats(stage_, stage_width_, input_, input_rows, count, input_.width);
      rows = {stage_, stage_width_ * std::int64_t{sizeof(float)}, counting.numbers};
    }
    if (shape_.depthwise) {
      for (std::int64_t i = 0; i < count; ++i) {
        add_elementwise_product(sums_of(begin_ + columns[i]), static_cast<const float*>(rows.at(i)),
                                weights, shape_.outputs);
      }
      return;
    }
    // Each panel asks for its part of the rows to come.
    ListedRows coming = input_.rows(input_rows + pairs_ahead);
    std::int64_t unasked = input_.is_cached() ? 0 : coming.row_bytes;
    for_each_panel(shape_, 0, shape_.groups, [&](const Panel& panel) {
      const std::int64_t asked = smaller(unasked, bytes_a_panel_);
      add_row_products({.left = rows.from_word(panel.group * shape_.inputs),
                        .right = weights + panel.first_weight,
                        .sums = sums_ + panel.first_sum,
                        .sums_stride = shape_.padded_width(),
                        .sum_rows = columns,
                        .rows = count,
                        .depth = shape_.inputs,
                        .vectors = panel.vectors,
                        .words = words_,
                        .coming = coming,
                        .coming_bytes = asked});
      coming = coming.from_word(asked / 4);
      unasked -= asked;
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
      const std::int32_t* neighbours = entries_at(job_.table, line, column);
      bool any = false;
      for (std::int64_t r = 0; r < height; ++r) {
        const std::int64_t place = (taps * tile_height) + r;
        const bool present = as_unsigned(neighbours[r]) < job_.input_rows;
        rows[place] = present ? input_of(neighbours[r], place) : zeros();
        any |= present;
      }
      if (any) weights[taps++] = weights_of(line);
    }
    if (shape_.depthwise) {
      for (std::int64_t tap = 0; tap < taps; ++tap) {
        for (std::int64_t r = 0; r < height; ++r) {
          add_elementwise_product(sums_of(column + r), rows[(tap * tile_height) + r], weights[tap],
                                  shape_.outputs);
        }
      }
    } else if (taps > 0) {
      for_each_panel(shape_, 0, shape_.groups, [&](const Panel& panel) {
        add_chained_products({.lefts = rows,
                              .first_left = panel.group * shape_.inputs,
                              .rights = weights,
                              .first_right = panel.first_weight,
                              .terms = taps,
                              .sums = sums_of(column) + panel.first_sum,
                              .sums_stride = shape_.padded_width(),
                              .rows = height,
                              .depth = shape_.inputs,
                              .vectors = panel.vectors});
      });
    }
    return line;
  }

  const ConvJob& job_;
  ConvShape shape_;
  const float* weight_;
  Features input_;
  gemm::Words words_;
  Features output_;
  std::int64_t begin_;
  std::int64_t end_;
  float* sums_;
  float* stage_;
  std::int64_t stage_width_;
  std::int64_t output_share_;
  std::int64_t bytes_a_panel_;
};

}  // namespace

void convolve_pair_lists(const ConvJob& job, std::int64_t first_column, float* scratch) {
  Tile(job, first_column, scratch).run_pair_lists();
}

void convolve_in_integers(const ConvJob& job, const IntegerOperands& integers,
                          std::int64_t first_column, float* scratch) {
  const Operands operands{
      .shape = integers.shape,
      .weight = integers.weight,
      .input = {integers.rows, DType::float32, job.input_rows, integers.row_words},
      .words = integers.words};
  if (!Tile(job, first_column, scratch, operands).try_integers(integers)) {
    convolve_pair_lists(job, first_column, scratch);
  }
}

void convolve_implicitly(const ConvJob& job, std::int64_t first_column, float* scratch) {
  Tile(job, first_column, scratch).run_implicitly();
}

}  // namespace pumice::PUMICE_TARGET
