// A convolution of bfloat16 features in 16-bit integers, as gemm/integer_panels.h describes them.
// Each input row is one run, and so is each output's line of each tap. A tile whose error would
// not be negligible is computed again in float32.
#pragma once

#include "gemm/job.h"
#include "sparse/conv/jobs.h"

namespace pumice {

// The packed operands of a layer with one group, whose inputs are a multiple of four.
struct IntegerOperands {
  static constexpr std::int64_t most_channels = 256;
  static constexpr std::int64_t header_words = 2;   // of a run
  static constexpr std::int64_t summary_words = 4;  // of a RunSummary

  gemm::Words words;
  ConvShape shape;  // with a run's words as its inputs
  std::int64_t row_words;
  float* weight;
  // For each tap, a summary of each padded output's run, and then their sum.
  float* weight_summaries;
  // Each has its run, and ends with that run's summary.
  float* rows;

  PUMICE_INLINE IntegerOperands(const ConvShape& layer, gemm::Words kind, float* memory)
      : words(kind),
        shape(packed(layer)),
        row_words(words_of_row(layer)),
        weight(memory),
        weight_summaries(weight + (shape.taps * shape.tap_size())),
        rows(weight_summaries + (shape.taps * summaries_of_tap(layer))) {}

  static PUMICE_INLINE std::int64_t floats_for(const ConvShape& layer, std::int64_t input_rows) {
    return (layer.taps * (packed(layer).tap_size() + summaries_of_tap(layer))) +
           (input_rows * words_of_row(layer));
  }

  [[nodiscard]] PUMICE_INLINE float* summary_of_row(std::int64_t row) const {
    return rows + ((row + 1) * row_words) - summary_words;
  }
  [[nodiscard]] PUMICE_INLINE float* summary_of_output(std::int64_t tap,
                                                       std::int64_t output) const {
    return weight_summaries + (tap * summaries_of_tap(shape)) + (output * summary_words);
  }
  [[nodiscard]] PUMICE_INLINE float* summary_of_tap(std::int64_t tap) const {
    return summary_of_output(tap, shape.padded_outputs());
  }

 private:
  static PUMICE_INLINE ConvShape packed(ConvShape layer) {
    layer.inputs = header_words + (layer.inputs / 2);
    return layer;
  }
  static PUMICE_INLINE std::int64_t words_of_row(const ConvShape& layer) {
    return round_up(packed(layer).inputs, 4) + summary_words;
  }
  static PUMICE_INLINE std::int64_t summaries_of_tap(const ConvShape& layer) {
    return (layer.padded_outputs() + 1) * summary_words;
  }
};

// Takes conv_tile_rows rows of the job's input.
PUMICE_DECLARE_KERNEL(void pack_integer_rows(const ConvJob& job, const IntegerOperands& integers,
                                             std::int64_t first_row))
// Reads the job's packed floats.
PUMICE_DECLARE_KERNEL(void pack_integer_tap(const ConvJob& job, const IntegerOperands& integers,
                                            std::int64_t tap))
PUMICE_DECLARE_KERNEL(void convolve_in_integers(const ConvJob& job, const IntegerOperands& integers,
                                                std::int64_t first_column, float* scratch))

}  // namespace pumice
