// Decides whether a block that was computed in integers is as good as an exact product.
//
// It is not where large values of one operand meet small ones of the other, where the terms cancel,
// or where the exact result would need no rounding. So the error that packing adds is estimated
// from summaries of the runs, and compared with the error of rounding the block to bfloat16.
#pragma once

#include "gemm/float_panels.h"

namespace pumice::PUMICE_TARGET {

// Of one run of a line. One operand's variance times the other's squares is a squared error.
struct RunSummary {
  double loss_variance, sum_of_squares;
};

constexpr std::int64_t most_checked_columns = 256;

// Takes the squared error that is expected in each row and each column of some sums. Their rows are
// whole vectors, `stride` apart.
bool errors_are_negligible(const double* of_row, std::int64_t rows, const double* of_column,
                           std::int64_t columns, const float* sums, std::int64_t stride);

// The squared error that is expected in each row and each column of a block.
struct ExpectedErrors {
  double of_row[block_rows];
  double of_column[block_columns];

  void add_run(const RunSummary* left, std::int64_t rows, const RunSummary* right,
               std::int64_t columns);
  [[nodiscard]] bool are_negligible(const float* sums, std::int64_t rows,
                                    std::int64_t columns) const {
    return errors_are_negligible(of_row, rows, of_column, columns, sums, block_columns);
  }
};

}  // namespace pumice::PUMICE_TARGET
