// What the CPU's convolution kernels are given: plain structs, and one task a call.
#pragma once

#include <cstdint>

#include "core/dispatch.h"
#include "core/portable.h"

namespace pumice {

// The widest vector's lanes. Rows of scratch memory are padded to it.
constexpr std::int64_t conv_padding = 16;
// The most output rows of one task. Their sums stay in the L2 cache.
constexpr std::int64_t conv_tile_rows = 256;
// The most rows that a task holds widened to float32 at one time.
constexpr std::int64_t conv_staged_rows = 192;
// The columns of one task of the weight's gradient.
constexpr std::int64_t conv_gradient_columns = 2048;

// A depthwise layer is described as one group with a single input, which each output reads from
// its own channel.
struct ConvShape {
  DType dtype;
  std::int64_t groups;
  std::int64_t outputs;  // of a group
  std::int64_t taps;
  std::int64_t inputs;  // of a group
  bool depthwise;

  [[nodiscard]] PUMICE_INLINE std::int64_t input_width() const {
    return depthwise ? outputs : groups * inputs;
  }
  [[nodiscard]] PUMICE_INLINE std::int64_t output_width() const { return groups * outputs; }
  [[nodiscard]] PUMICE_INLINE std::int64_t padded_outputs() const {
    return round_up(outputs, conv_padding);
  }
  [[nodiscard]] PUMICE_INLINE std::int64_t padded_width() const {
    return groups * padded_outputs();
  }
  // The floats of one tap, in packed weights or partial gradients.
  [[nodiscard]] PUMICE_INLINE std::int64_t tap_size() const { return inputs * padded_width(); }
};

struct StridedWeight {
  void* data;
  std::int64_t group_stride;
  std::int64_t output_stride;
  std::int64_t tap_stride;
  std::int64_t input_stride;
};

struct ConvTable {
  const std::int32_t* neighbours;
  const std::int32_t* order;
  std::int64_t taps;
  std::int64_t columns;
  // Line t of the table belongs to the weight's tap first_tap + t * tap_step.
  std::int64_t first_tap;
  std::int64_t tap_step;
};

struct ConvJob {
  ConvShape shape;
  ConvTable table;
  const void* input;
  std::uint32_t input_rows;
  const float* packed_weight;
  // Whether tiles multiply bfloat16 values two at a time. The weight is then packed in words.
  bool in_words;
  std::int64_t tile_rows;
  // Sums start from these float32 rows if there are any, and else from the bias, or from zero.
  const float* carried;
  const void* bias;
  void* output;
  std::int64_t output_stride;  // more than its width where a job has a slice of the outputs
  DType output_dtype;
  bool relu;

  [[nodiscard]] PUMICE_INLINE ConvShape packed_shape() const {
    ConvShape packed = shape;
    packed.inputs /= in_words ? 2 : 1;
    return packed;
  }
};

struct WeightGradientJob {
  ConvShape shape;
  ConvTable table;
  const void* input;
  std::uint32_t input_rows;
  const void* grad_output;
  bool in_words;
};

// The distance between rows in a buffer: an odd number of cache lines, so that they use every set.
// It leaves room for a vector past the end of the row.
PUMICE_INLINE std::int64_t conv_stage_width(std::int64_t width) {
  return round_up(width + conv_padding, conv_padding) | conv_padding;
}

// A thread's scratch memory, in floats: this many rows as wide as the output, then as the input.
PUMICE_INLINE std::int64_t conv_scratch_size(const ConvShape& shape) {
  return (conv_tile_rows * shape.padded_width()) +
         ((conv_staged_rows + 1) * conv_stage_width(shape.input_width()));
}

// Packing and unpacking take these many inputs, or words, of one group in a task.
constexpr std::int64_t conv_weight_block = 16;

PUMICE_DECLARE_KERNEL(void pack_weight(const ConvShape& shape, const StridedWeight& weight,
                                       bool in_words, float* packed, std::int64_t group,
                                       std::int64_t first_input))
PUMICE_DECLARE_KERNEL(void convolve_pair_lists(const ConvJob& job, std::int64_t first_column,
                                               float* scratch))
PUMICE_DECLARE_KERNEL(void convolve_implicitly(const ConvJob& job, std::int64_t first_column,
                                               float* scratch))

// Adds to one tap's `partial`, which is laid out like its packed weights.
PUMICE_DECLARE_KERNEL(void add_weight_gradient(const WeightGradientJob& job, std::int64_t line,
                                               std::int64_t first_column, float* partial,
                                               float* scratch))
// Sums `copies` sets of partial gradients, each of all taps.
PUMICE_DECLARE_KERNEL(void unpack_weight_gradient(const ConvShape& shape, const float* partials,
                                                  std::int64_t copies, const StridedWeight& weight,
                                                  std::int64_t group, std::int64_t first_input))

PUMICE_DECLARE_KERNEL(void sum_rows(const void* rows, DType dtype, std::int64_t count,
                                    std::int64_t width, void* sums, DType sums_dtype))

}  // namespace pumice
