// The mathematics of normalization, over one lane or a vector, for the CPU and CUDA kernels.
//
// A row's Sums are of x - shift and of its square in the forward pass. In the backward pass they
// are of g and of g times the normalized value, where g = grad_output * weight.
#pragma once

#include "formats/floating.h"
#include "rows/reductions.h"

namespace pumice::PUMICE_TARGET {

template <class T>
struct Moments {
  T mean;
  T variance;
};

// `sum_around(shift)` sweeps a row. The mean square minus the squared mean cancels when the mean is
// large, so then a second sweep measures from the mean. Most rows of a network need only one.
// `anywhere(condition)` lets threads that sweep together agree.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class T, class SumAround, class Anywhere>
PUMICE_INLINE Moments<T> row_moments(bool centered, T width, const SumAround& sum_around,
                                     const Anywhere& anywhere) {
  Sums<T> sums = sum_around(0.0F);
  const T mean_square = sums.product / width;
  if (!centered) return {0, mean_square};
  const T mean = sums.plain / width;
  // This bounds the growth of the rounding error to a seventh.
  const bool accurate = 8 * mean * mean <= mean_square && mean_square < from_bits(infinity_bits);
  const Moments<T> direct{mean, mean_square - (mean * mean)};
  if (!anywhere(!accurate)) return direct;

  const auto shift = static_cast<float>(mean);
  sums = sum_around(shift);
  const T offset = sums.plain / width;
  const T variance = (sums.product / width) - (offset * offset);
  return accurate ? direct : Moments<T>{shift + offset, variance < 0 ? 0 : variance};
}

struct Statistics {
  float mean;
  float rstd;
};

template <class F>
PUMICE_INLINE F normalized(F x, Statistics row) {
  return (x - row.mean) * row.rstd;
}

// What the output is divided by to recover the normalized value.
template <class F>
PUMICE_INLINE F floored_weight(F weight, float floor) {
  return with_sign_bit_of(max(broadcast<F>(floor), abs(weight)), weight);
}

// The row's means of g and of g times the normalized value. The first is zero for RMSNorm.
struct Projection {
  float on_ones;
  float on_normal;
};

template <class T>
PUMICE_INLINE Projection projection_of(Sums<T> sums, bool centered, T width) {
  return {centered ? static_cast<float>(sums.plain / width) : 0.0F,
          static_cast<float>(sums.product / width)};
}

template <class F>
PUMICE_INLINE F input_gradient(F g, F normal, Projection projection, float rstd) {
  return fma(normal, broadcast<F>(-projection.on_normal), g - projection.on_ones) * rstd;
}

}  // namespace pumice::PUMICE_TARGET
