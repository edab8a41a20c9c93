// The mathematics of normalization, over one lane or a vector, for the CPU and CUDA kernels.
//
// A row's Sums are of x * scale - shift and of its square in the forward pass. In the backward pass
// they are of g and of g times the normalized value, where g = grad_output * weight.
#pragma once

#include <type_traits>

#include "formats/floating.h"
#include "rows/reductions.h"

namespace pumice::PUMICE_TARGET {

template <class T>
struct Moments {
  T mean;
  T variance;
};

// `sum_scaled(scale, shift)` sweeps a row. The mean square minus the squared mean cancels when the
// mean is large, so then a second sweep measures from the mean. Most rows need only one.
// `anywhere(condition)` lets threads that sweep together agree.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class T, class SumScaled, class Anywhere>
PUMICE_INLINE Moments<T> row_moments(bool centered, T width, float scale,
                                     const SumScaled& sum_scaled, const Anywhere& anywhere) {
  Sums<T> sums = sum_scaled(scale, 0.0F);
  const T mean_square = sums.product / width;
  if (!centered) return {0, mean_square};
  const T mean = sums.plain / width;
  // This bounds the growth of the rounding error to a seventh.
  const bool accurate = 8 * mean * mean <= mean_square && mean_square < from_bits(infinity_bits);
  const Moments<T> direct{mean, mean_square - (mean * mean)};
  if (!anywhere(!accurate)) return direct;

  const auto shift = static_cast<float>(mean);
  sums = sum_scaled(scale, shift);
  const T offset = sums.plain / width;
  const T variance = (sums.product / width) - (offset * offset);
  return accurate ? direct : Moments<T>{shift + offset, variance < 0 ? 0 : variance};
}

// The mean and rstd of a row's values times `scale`, a power of two.
struct Statistics {
  float scale;
  float mean;
  float rstd;

  // From a row's own mean and rstd. Halved, no two floats are further apart than a float can say.
  static PUMICE_INLINE Statistics of(float mean, float rstd) { return {0.5F, mean / 2, rstd * 2}; }
  [[nodiscard]] PUMICE_INLINE float own_mean() const { return mean / scale; }
  [[nodiscard]] PUMICE_INLINE float own_rstd() const { return rstd * scale; }
};

template <class T>
PUMICE_INLINE float reciprocal_root(T x) {
  if constexpr (std::is_same_v<T, float>) {
    return 1 / sqrt(x);
  } else {
    return static_cast<float>(1 / __builtin_sqrt(x));
  }
}

// A row whose squares overflow, or underflow where eps does not hide that, is measured again at
// another scale. Each of the two scales suits every such row of fewer than 2^30 floats.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class T, class SumScaled, class Anywhere>
PUMICE_INLINE Statistics row_statistics(bool centered, T width, float eps,
                                        const SumScaled& sum_scaled, const Anywhere& anywhere) {
  float scale = 1;
  for (bool again = false;; again = true) {
    const Moments<T> row = row_moments(centered, width, scale, sum_scaled, anywhere);
    const T square = row.variance + (T{eps} * scale * scale);
    const auto mean = static_cast<float>(row.mean);
    if (!again) {
      const bool huge = !(square < from_bits(infinity_bits));
      const bool tiny = square < 0x1p-110F && abs(mean) < 0x1p-30F;
      if (anywhere(huge || tiny)) {
        if (huge) scale = 0x1p-80F;
        if (tiny) scale = 0x1p96F;
        continue;
      }
    } else if (row.variance == 0) {
      // All that is left is eps, which the scale may have taken out of range.
      return {1, mean / scale, reciprocal_root(T{eps})};
    }
    return {scale, mean, reciprocal_root(square)};
  }
}

template <class F>
PUMICE_INLINE F deviation(F x, float scale, float shift) {
  return fma(x, broadcast<F>(scale), broadcast<F>(-shift));
}

template <class F>
PUMICE_INLINE F normalized(F x, Statistics row) {
  return deviation(x, row.scale, row.mean) * row.rstd;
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
