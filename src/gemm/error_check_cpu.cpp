#include "gemm/error_check.h"

namespace pumice::PUMICE_TARGET {
namespace {

// Squared errors add, so a block's error grows by at most the root of 1.15, which is 1.07.
constexpr double block_share = 0.15;
// A row or column may be far smaller than the rest, so each is checked too. Its values must be this
// many times their expected errors, in root mean square. Rounding errors are about 1 / 600.
constexpr double least_margin = 400;

PUMICE_INLINE void add_errors(double* errors, const RunSummary* lines, std::int64_t count,
                              const RunSummary* others, std::int64_t other_count) {
  RunSummary total{};
  for (const RunSummary* other = others; other < others + other_count; ++other) {
    total.loss_variance += other->loss_variance;
    total.sum_of_squares += other->sum_of_squares;
  }
  for (std::int64_t i = 0; i < count; ++i) {
    errors[i] += (lines[i].loss_variance * total.sum_of_squares) +
                 (lines[i].sum_of_squares * total.loss_variance);
  }
}

// Sums are measured in units of the expected error, or their squares would not fit in a float. A
// line that expects none needs no measure.
PUMICE_INLINE float per_unit(double expected) {
  return expected == 0 ? 0 : static_cast<float>(1 / __builtin_sqrt(expected));
}

PUMICE_INLINE std::int64_t count_inexact(const double* expected, std::int64_t lines) {
  std::int64_t count = 0;
  for (std::int64_t i = 0; i < lines; ++i) count += expected[i] != 0 ? 1 : 0;
  return count;
}

PUMICE_INLINE bool has_margin(double expected, float squared_margins, std::int64_t count) {
  return expected == 0 ||
         squared_margins >= least_margin * least_margin * static_cast<double>(count);
}

}  // namespace

void ExpectedErrors::add_run(const RunSummary* left, std::int64_t rows, const RunSummary* right,
                             std::int64_t columns) {
  add_errors(of_row, left, rows, right, columns);
  add_errors(of_column, right, columns, left, rows);
}

bool errors_are_negligible(const double* of_row, std::int64_t rows, const double* of_column,
                           std::int64_t columns, const float* sums, std::int64_t stride) {
  double expected = 0;
  for (std::int64_t i = 0; i < rows; ++i) expected += of_row[i];
  if (expected == 0) return true;
  const std::int64_t inexact_rows = count_inexact(of_row, rows);
  const std::int64_t inexact_columns = count_inexact(of_column, columns);

  // A value's expected error is taken as its row's, times its column's share of the block's.
  alignas(64) float column_factors[most_checked_columns]{};
  alignas(64) float column_margins[most_checked_columns]{};
  for (std::int64_t j = 0; j < columns; ++j) column_factors[j] = per_unit(of_column[j] / expected);
  double rounding = 0;
  for (std::int64_t i = 0; i < rows; ++i, sums += stride) {
    const float factor = per_unit(of_row[i]);
    Floats row_margins{};
    Floats row_rounding{};
    for (std::int64_t j = 0; j < columns; j += lanes) {
      const Floats sum = load(sums + j);
      // How a tie rounds does not change the size of the error.
      const Floats error = (sum - from_bits((to_bits(sum) + 0x8000U) & 0xFFFF0000U)) * factor;
      row_rounding = fma(error, error, row_rounding);
      const Floats margin = sum * factor * load(column_factors + j);
      row_margins = fma(margin, margin, row_margins);
      store(column_margins + j, fma(margin, margin, load(column_margins + j)));
    }
    if (!has_margin(of_row[i], reduce_sum(row_margins), inexact_columns)) return false;
    rounding += of_row[i] * reduce_sum(row_rounding);
  }
  for (std::int64_t j = 0; j < columns; ++j) {
    if (!has_margin(of_column[j], column_margins[j], inexact_rows)) return false;
  }
  return expected <= block_share * rounding;
}

}  // namespace pumice::PUMICE_TARGET
