// The mathematics of batch normalization, over one lane or a vector, for the CPU and CUDA kernels.
//
// Each pass needs two Sums of every column. Parts of the column add theirs up in float32, and the
// parts are added in float64. In the forward pass they are of x - origin and of its square. In the
// backward pass they are of g and of g * (x - mean), where g is the gradient behind the ReLU.
#pragma once

#include "formats/floating.h"
#include "ops/batch_norm/kernels.h"
#include "rows/reductions.h"

namespace pumice::PUMICE_TARGET {

// The first three rows of `coefficients`.
template <class F>
struct Affine {
  F mean;
  F scale;
  F bias;

  // Subtracting first keeps the digits that a large mean would otherwise cancel.
  [[nodiscard]] PUMICE_INLINE F operator()(F x) const { return fma(x - mean, scale, bias); }
};

// `value` where a ReLU lets `gate` through, which it does with NaN.
template <class F>
PUMICE_INLINE F gated(F gate, F value) {
  return select(gate <= 0.0F, F{}, value);
}

// The part of g that the batch's statistics take away is offset + slope * (x - mean).
template <class F>
struct Trend {
  F offset;
  F slope;

  [[nodiscard]] PUMICE_INLINE F removed_from(F g, F deviation) const {
    return fma(deviation, -slope, g - offset);
  }
};

PUMICE_INLINE float read_or(const rows::Operand& from, std::int64_t index, float absent) {
  if (from.data == nullptr) return absent;
  if (from.dtype == DType::float32) return static_cast<const float*>(from.data)[index];
  const std::uint16_t half = static_cast<const std::uint16_t*>(from.data)[index];
  return from.dtype == DType::bfloat16 ? BFloat16::decode(half) : Float16::decode(half);
}

PUMICE_INLINE void write_if_present(const rows::Operand& to, std::int64_t index, double value) {
  if (to.data == nullptr) return;
  const auto narrow = static_cast<float>(value);
  if (to.dtype == DType::float32) {
    static_cast<float*>(to.data)[index] = narrow;
  } else {
    static_cast<std::uint16_t*>(to.data)[index] =
        to.dtype == DType::bfloat16 ? BFloat16::encode(narrow) : Float16::encode(narrow);
  }
}

// Measured from an infinity, an infinite mean would come out as NaN.
PUMICE_INLINE float finite_or_zero(float x) { return magnitude_bits(x) < infinity_bits ? x : 0; }

// Any value of the column will do, since float64 has the digits that it may cancel.
PUMICE_INLINE float origin_of(const batch_norm::Forward& job, std::int64_t channel) {
  return job.rows == 0 ? 0 : finite_or_zero(read_or(job.input, channel, 0));
}

// A part measures its `count` values from a `shift` near their mean, as float32 needs.
PUMICE_INLINE Sums<double> moved_to_origin(Sums<float> part, double count, float shift,
                                           float origin) {
  const double step = double{shift} - origin;
  const double plain = part.plain + (count * step);
  return {plain, part.product + (step * (part.plain + plain))};
}

// Writes a channel's coefficients and next running statistics. Only the batch's need `sums`.
PUMICE_INLINE void finish_statistics(const batch_norm::Forward& job, std::int64_t channel,
                                     Sums<double> sums) {
  const double running_mean = read_or(job.running_mean, channel, 0);
  const double running_var = read_or(job.running_var, channel, 1);
  double mean = running_mean;
  double variance = running_var;
  double next_mean = running_mean;
  double next_var = running_var;
  if (job.statistics == BatchStatistics::batch && job.rows > 0) {
    const auto rows = static_cast<double>(job.rows);
    const double offset = sums.plain / rows;
    mean = origin_of(job, channel) + offset;
    variance = (sums.product / rows) - (offset * offset);
    if (variance < 0) variance = 0;
    next_mean = (job.momentum * mean) + ((1 - job.momentum) * running_mean);
    next_var = (job.momentum * variance * rows / (rows - 1)) + ((1 - job.momentum) * running_var);
  }
  write_if_present(job.next_mean, channel, next_mean);
  write_if_present(job.next_var, channel, next_var);

  const double inverse = 1 / ::sqrt(variance + job.eps);
  float* column = job.coefficients + channel;
  column[0] = static_cast<float>(mean);
  column[job.channels] = static_cast<float>(read_or(job.weight, channel, 1) * inverse);
  column[2 * job.channels] = read_or(job.bias, channel, 0);
  column[3 * job.channels] = static_cast<float>(inverse);
}

// Writes the gradients of a channel's weight and bias.
PUMICE_INLINE Trend<float> finish_gradients(const batch_norm::Backward& job, std::int64_t channel,
                                            Sums<double> sums) {
  const double inverse = job.rows == 0 ? 0 : job.coefficients[(3 * job.channels) + channel];
  write_if_present(job.grad_weight, channel, sums.product * inverse);
  write_if_present(job.grad_bias, channel, sums.plain);
  const auto rows = static_cast<double>(job.rows == 0 ? 1 : job.rows);
  return {static_cast<float>(sums.plain / rows),
          static_cast<float>(sums.product * inverse * inverse / rows)};
}

}  // namespace pumice::PUMICE_TARGET
