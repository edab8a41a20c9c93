// The squared errors that packing into integers is expected to add to one tile of the output.
#pragma once

#include "gemm/error_check.h"
#include "sparse/conv/integers.h"

namespace pumice::PUMICE_TARGET {

static_assert(sizeof(RunSummary) == IntegerOperands::summary_words * sizeof(float));
static_assert(IntegerOperands::most_channels <= most_checked_columns);

class IntegerErrors {
 public:
  explicit IntegerErrors(const IntegerOperands& integers) : integers_(integers) {}

  // For some pairs of one tap. `columns` count from the tile's first.
  void add(std::int64_t tap, const std::int32_t* input_rows, const std::int32_t* columns,
           std::int64_t count) {
    const RunSummary weights = read(integers_.summary_of_tap(tap));
    RunSummary rows{};
    for (std::int64_t i = 0; i < count; ++i) {
      const RunSummary row = read(integers_.summary_of_row(input_rows[i]));
      of_row_[columns[i]] += error_of(row, weights);
      rows.loss_variance += row.loss_variance;
      rows.sum_of_squares += row.sum_of_squares;
    }
    for (std::int64_t output = 0; output < integers_.shape.outputs; ++output) {
      of_output_[output] += error_of(rows, read(integers_.summary_of_output(tap, output)));
    }
  }

  [[nodiscard]] bool are_negligible(const float* sums, std::int64_t rows) const {
    const ConvShape& shape = integers_.shape;
    return errors_are_negligible(of_row_, rows, of_output_, shape.outputs, sums,
                                 shape.padded_outputs());
  }

 private:
  static PUMICE_INLINE RunSummary read(const float* from) {
    RunSummary summary{};
    memcpy(&summary, from, sizeof summary);
    return summary;
  }
  static PUMICE_INLINE double error_of(RunSummary a, RunSummary b) {
    return (a.loss_variance * b.sum_of_squares) + (a.sum_of_squares * b.loss_variance);
  }

  IntegerOperands integers_;
  double of_row_[conv_tile_rows] = {};
  double of_output_[IntegerOperands::most_channels] = {};
};

}  // namespace pumice::PUMICE_TARGET
