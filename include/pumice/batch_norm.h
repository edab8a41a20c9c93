// Batch normalization of a [rows, channels] matrix, with the addition and the ReLU that follow it:
//
//   output = relu((input - mean) / sqrt(variance + eps) * weight + bias + residual)
//
// The matrices are contiguous and share one dtype: float32, bfloat16 or float16. Each vector has
// an element for each channel, and any of those dtypes. Arithmetic is float32, long sums end in
// float64, and the variance is measured from a value near the mean, so it does not cancel.
// Results are overwritten, and must overlap no other argument except where that is said.
#pragma once

#include <cstdint>

#include "pumice/tensor.h"

namespace pumice {

constexpr std::int64_t batch_norm_max_channels = std::int64_t{1} << 20;

// Where the mean and the variance come from.
enum class BatchStatistics : std::uint8_t {
  batch,     // the input's columns; one row is refused
  running,   // `running_mean` and `running_var`
  recorded,  // an earlier call's `coefficients`, which stand for the weight and the bias too
};

struct BatchNormForward {
  std::int64_t rows = 0;
  std::int64_t channels = 0;
  BatchStatistics statistics = BatchStatistics::batch;
  bool relu = false;
  double eps = 1e-5;
  double momentum = 0.1;

  Buffer input;
  Buffer residual;  // optional, as are the four vectors
  Buffer weight;
  Buffer bias;
  Buffer running_mean;
  Buffer running_var;

  Buffer output;  // may be the input's very memory
  // float32 [4, channels]: the mean, weight / deviation, the bias and 1 / deviation.
  Buffer coefficients;
  // Optional, with the batch's statistics: the running ones, moved by `momentum` towards the mean
  // and the unbiased variance if there are rows. Each may be the very memory of the one it follows.
  Buffer next_mean;
  Buffer next_var;
};

struct BatchNormBackward {
  std::int64_t rows = 0;
  std::int64_t channels = 0;
  bool batch_statistics = true;
  bool relu = false;

  Buffer grad_output;
  Buffer input;
  Buffer output;  // needed only if there were both a residual and a ReLU
  Buffer coefficients;

  Buffer grad_input;  // all four are optional
  Buffer grad_residual;
  Buffer grad_weight;
  Buffer grad_bias;
};

// A workspace is at least this many bytes on the same device, at a multiple of 16 bytes.
std::int64_t workspace_bytes(const BatchNormForward& arguments);
std::int64_t workspace_bytes(const BatchNormBackward& arguments);

void batch_norm_forward(const BatchNormForward& arguments, const Buffer& workspace,
                        Stream stream = {});
void batch_norm_backward(const BatchNormBackward& arguments, const Buffer& workspace,
                         Stream stream = {});

}  // namespace pumice
