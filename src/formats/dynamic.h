// bitsandbytes' "dynamic" 8-bit code: value = table[code] * scale, with scale the largest
// magnitude.
//
// The table holds 0, 1 and, in decade i = 0..6, K evenly spaced values between 10^(i-7) and
// 10^(i-6): K = 2^i and their negatives if signed, else K = 2^(i+1). A value's position in it is
// therefore a piecewise linear function, and no search is needed.
#pragma once

#include "simd/generic.h"

namespace pumice::PUMICE_TARGET {

struct Dynamic {
  using Code = std::uint8_t;
  static constexpr int noise_period = 256;

  const float* table;
  bool is_signed;
  // For divisors: a positive value must not become zero.
  bool keeps_positive;

  static PUMICE_INLINE float scale_for(float largest) {
    return largest > 0 ? max(largest, smallest_scale) : 0.0F;
  }

  template <class F>
  [[nodiscard]] PUMICE_INLINE F decode(Int<F> code, float scale) const {
    return gather(table, code) * scale;
  }

  static PUMICE_INLINE float inverse_of(float scale) { return 1.0F / max(scale, smallest_scale); }

  template <class F>
  [[nodiscard]] PUMICE_INLINE Int<F> encode(F x, float inverse, UInt<F> noise) const {
    using I = Int<F>;
    const F magnitude = abs(x) * inverse;
    const I bits = as_signed(to_bits(x));
    // One for a positive value that must stay so, else at most zero.
    const I least = min(bits, broadcast<I>(keeps_positive ? 1 : 0));
    if (!is_signed) {
      const I steps = rounded(levels_from_zero<2>(magnitude), noise);
      return min(max(steps, least), broadcast<I>(255));
    }
    const I steps = max(rounded(levels_from_zero<1>(magnitude), noise), least);
    return min(max(with_sign_of(steps, bits) + signed_zero, I{}), broadcast<I>(255));
  }

 private:
  static constexpr int signed_zero = 127;
  static constexpr int fraction_bits = 22;
  static constexpr std::uint32_t fraction_mask = (1U << fraction_bits) - 1;
  static constexpr float smallest_scale = 0x1p-120F;

  template <class F>
  static PUMICE_INLINE Int<F> rounded(F position, UInt<F> noise) {
    const Int<F> fixed_point = truncate(position * (1 << fraction_bits));
    return (fixed_point + as_signed(noise & fraction_mask)) >> fraction_bits;
  }

  // Whole at each level and straight between levels, so that rounding it is unbiased. Reading the
  // two neighbours from the table instead would take most of a step's time on AVX2.
  template <int levels_a_rank, class F>
  static PUMICE_INLINE F levels_from_zero(F magnitude) {
    constexpr float density = levels_a_rank;
    const F rank = decade_rank(magnitude) * density;
    // Levels lie at half ranks. Between two decades the rank's slope falls fivefold, so there it
    // bulges by a third of a level.
    const F border = from_bits((to_bits(rank) + (1U << 22)) & as_unsigned(infinity_bits));
    const F bulge =
        max(fma(abs(rank - border), broadcast<F>(-2.0F / 3), broadcast<F>(1.0F / 3)), F{});
    const F inner = (rank - (density - 0.5F)) - bulge;
    // The levels 0 and 1 are off that grid.
    const F near_zero = magnitude * (levels_a_rank == 1 ? 1 / 5.5e-7F : 1 / 3.25e-7F);
    const F near_one = fma(rank, broadcast<F>(2.0F), broadcast<F>(1 - (129 * density)));
    return select(near_zero < 1.0F, near_zero, max(inner, near_one));
  }

  // Runs from 2^i to 2^(i+1) across decade i.
  template <class F>
  static PUMICE_INLINE F decade_rank(F magnitude) {
    F rank = broadcast<F>(128.0F);
    float slope = 1e6F / 0.9F;
    float intercept = 8.0F / 9.0F;
    PUMICE_UNROLL
    for (int decade = 0; decade < 7; ++decade) {
      rank = min(fma(magnitude, broadcast<F>(slope), broadcast<F>(intercept)), rank);
      slope /= 5;
      intercept *= 2;
    }
    return rank;
  }
};

}  // namespace pumice::PUMICE_TARGET
