#include "gemm/error_check.h"

namespace pumice::PUMICE_TARGET {
namespace {

// Squared errors add, so a block's error grows by at most the root of 1.15, which is 1.07.
constexpr double block_share = 0.15;
// A row or column may be far smaller than the rest, so each is checked too. It is a small sample.
constexpr double line_share = 1;

PUMICE_INLINE void add_errors(double* errors, const RunSummary* lines, std::int64_t count,
                              const RunSummary* others, std::int64_t other_count) {
  RunSummary total{};
  for (const RunSummary* other = others; other < others + other_count; ++other) {
    total.loss_variance += other->loss_variance;
    total.squared_total_loss += other->squared_total_loss;
    total.squared_mean += other->squared_mean;
    total.sum_of_squares += other->sum_of_squares;
  }
  for (std::int64_t i = 0; i < count; ++i) {
    errors[i] += (lines[i].loss_variance * total.sum_of_squares) +
                 (lines[i].squared_total_loss * total.squared_mean) +
                 (lines[i].squared_mean * total.squared_total_loss) +
                 (lines[i].sum_of_squares * total.loss_variance);
  }
}

// Rounding errors are measured in units of the expected error, or their squares would not fit in a
// float. A line that expects none needs no measure.
PUMICE_INLINE float per_unit(double expected) {
  return expected == 0 ? 0 : static_cast<float>(1 / __builtin_sqrt(expected));
}

PUMICE_INLINE bool is_small(double expected, float rounding) {
  return expected == 0 || rounding * line_share >= 1;
}

}  // namespace

void ExpectedErrors::add_run(const RunSummary* left, std::int64_t rows, const RunSummary* right,
                             std::int64_t columns) {
  add_errors(of_row, left, rows, right, columns);
  add_errors(of_column, right, columns, left, rows);
}

bool ExpectedErrors::are_negligible(const float* sums, std::int64_t rows,
                                    std::int64_t columns) const {
  alignas(64) float column_factors[block_columns]{};
  alignas(64) float column_roundings[block_columns]{};
  for (std::int64_t j = 0; j < columns; ++j) column_factors[j] = per_unit(of_column[j]);
  double expected = 0;
  double rounding = 0;
  for (std::int64_t i = 0; i < rows; ++i, sums += block_columns) {
    const float factor = per_unit(of_row[i]);
    Floats squares{};
    for (std::int64_t j = 0; j < columns; j += lanes) {
      const Floats sum = load(sums + j);
      // How a tie rounds does not change the size of the error.
      const Floats error = sum - from_bits((to_bits(sum) + 0x8000U) & 0xFFFF0000U);
      squares = fma(error * factor, error * factor, squares);
      const Floats relative = error * load(column_factors + j);
      store(column_roundings + j, fma(relative, relative, load(column_roundings + j)));
    }
    const float row_rounding = reduce_sum(squares);
    if (!is_small(of_row[i], row_rounding)) return false;
    expected += of_row[i];
    rounding += of_row[i] * row_rounding;
  }
  for (std::int64_t j = 0; j < columns; ++j) {
    if (!is_small(of_column[j], column_roundings[j])) return false;
  }
  return expected <= block_share * rounding;
}

}  // namespace pumice::PUMICE_TARGET
