// Packs features and weights into runs of 16-bit integers.
#include "sparse/conv/integers.h"

#include "gemm/integer_panels.h"
#include "sparse/conv/operands.h"

namespace pumice::PUMICE_TARGET {
namespace {

constexpr std::int64_t most_channels = IntegerOperands::most_channels;
static_assert(most_channels <= run_length);

// Packs the vector of lines at `from`. One sum has terms from many runs, which may well be equal,
// so each lane and each `key` gets a dither of its own.
#ifdef PUMICE_HAS_INTEGER_PANELS
void pack_lines(float* to, const float* from, std::int64_t width, std::int64_t depth,
                std::int64_t key, RunSummary* summaries) {
  using Panels = IntegerPanels<VnniProducts>;
  static_assert(Panels::first_pair_row == IntegerOperands::header_words);
  auto nothing = [] {};
  Panels::pack_run(
      to, width, [=](std::int64_t k) { return load(from + (k * width)); },
      [dither = Dither::for_run(key)](std::int64_t k) { return load(dither + k); }, depth, nothing,
      summaries);
}
#else
// words_for_bfloat16 gives no integers on this target.
template <class... Arguments>
void pack_lines(Arguments... /*unused*/) {
  __builtin_trap();
}
#endif

}  // namespace

void pack_integer_rows(const ConvJob& job, const IntegerOperands& integers,
                       std::int64_t first_row) {
  const Features input{job.input, job.shape.dtype, job.input_rows, job.shape.inputs};
  const std::int64_t end = smaller(first_row + conv_tile_rows, input.count);
  // Runs are packed with a line in each lane, so the rows are transposed and transposed back.
  alignas(64) float rows[lanes * most_channels];
  alignas(64) float lines[most_channels * lanes];
  alignas(64) float words[most_channels * lanes] = {};
  const std::int64_t stride = round_up(input.width, lanes);
  const std::int64_t row_words = integers.row_words;
  for (std::int64_t first = first_row; first < end; first += lanes) {
    std::int32_t numbers[lanes];
    for (int i = 0; i < lanes; ++i)
      numbers[i] = static_cast<std::int32_t>(smaller(first + i, end - 1));
    stage_floats(rows, stride, input, numbers, lanes, input.width);
    transpose_lanes(lines, lanes, rows, stride, input.width);
    RunSummary summaries[lanes];
    pack_lines(words, lines, lanes, input.width, job.shape.taps + first, summaries);

    const std::int64_t count = smaller(lanes, end - first);
    float* own = integers.rows + (first * row_words);
    float* to = count == lanes ? own : rows;
    for (std::int64_t word = 0; word < integers.shape.inputs; word += 4) {
      Floats four[4];
      PUMICE_UNROLL
      for (int i = 0; i < 4; ++i) four[i] = load(words + ((word + i) * lanes));
      store_columns(to + word, row_words, four);
    }
    if (to != own) memcpy(own, to, count * row_words * sizeof(float));
    for (std::int64_t i = 0; i < count; ++i) {
      memcpy(integers.summary_of_row(first + i), summaries + i, sizeof(RunSummary));
    }
  }
}

void pack_integer_tap(const ConvJob& job, const IntegerOperands& integers, std::int64_t tap) {
  const ConvShape& shape = job.shape;
  RunSummary total{};
  for_each_panel(shape, 0, 1, [&](const Panel& panel) {
    const float* from = job.packed_weight + (tap * shape.tap_size()) + panel.first_weight;
    float* to = integers.weight + (tap * integers.shape.tap_size()) +
                (panel.first_sum * integers.shape.inputs);
    const std::int64_t width = panel.vectors * lanes;
    for (std::int64_t line = 0; line < width; line += lanes) {
      RunSummary summaries[lanes];
      pack_lines(to + line, from + line, width, shape.inputs, tap, summaries);
      memcpy(integers.summary_of_output(tap, panel.output + line), summaries, sizeof summaries);
      for (const RunSummary& summary : summaries) {
        total.loss_variance += summary.loss_variance;
        total.sum_of_squares += summary.sum_of_squares;
      }
    }
  });
  memcpy(integers.summary_of_tap(tap), &total, sizeof total);
}

}  // namespace pumice::PUMICE_TARGET
