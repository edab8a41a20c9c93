// bitsandbytes' "dynamic" 8-bit code: value = table[code] * scale, with scale the largest
// magnitude.
//
// The table holds 0, 1 and, in decade i = 0..6, K evenly spaced values between 10^(i-7) and
// 10^(i-6): K = 2^i and their negatives if signed, else K = 2^(i+1). So a level and its position
// are piecewise linear functions of each other, and the table itself is never read.
#pragma once

#include "formats/block_code.h"
#include "simd/lookup.h"

namespace pumice::PUMICE_TARGET {

template <bool is_signed>
struct Dynamic {
  using Code = std::uint8_t;
  static constexpr int noise_period = short_noise_period;

  // For divisors: a positive value must not become zero.
  bool keeps_positive;

  static PUMICE_INLINE float scale_for(float largest) {
    return largest > 0 ? max(largest, smallest_scale) : 0.0F;
  }

  template <class F>
  static PUMICE_INLINE F decode(Int<F> code, float scale) {
    // Counted from zero, each decade's levels fill a binade. The last entry is for the level 1.
    const Int<F> steps = is_signed ? code - signed_zero : code;
    const UInt<F> rank = to_bits(abs(to_float(steps)) + (density - 0.5F));
    const F within = from_bits((rank & mantissa_mask) | one_bits) - 1.0F;
    constexpr float last = 1 / (0.1F + (0.9F / (256 * density)));
    const F decade = lookup8({1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1, last},
                             as_signed(rank >> 23) - (is_signed ? 127 : 128));
    const F level = decade * fma(within, broadcast<F>(0.9F), broadcast<F>(0.1F)) * scale;
    const UInt<F> sign = is_signed ? as_unsigned(steps) & sign_bit : UInt<F>{};
    return from_bits(as_unsigned(select(steps == 0, steps, as_signed(to_bits(level)))) | sign);
  }

  static PUMICE_INLINE float inverse_of(float scale) { return 1.0F / max(scale, smallest_scale); }

  template <class F>
  [[nodiscard]] PUMICE_INLINE Int<F> encode(F x, float inverse, UInt<F> noise) const {
    using I = Int<F>;
    const I bits = as_signed(to_bits(x));
    // One for a positive value that must stay so, else at most zero.
    const I least = min(bits, broadcast<I>(keeps_positive ? 1 : 0));
    const I steps = max(truncate(position(abs(x) * inverse) + fraction_of<F>(noise)), least);
    if constexpr (!is_signed) return min(steps, broadcast<I>(255));
    return min(max(with_sign_of(steps, bits) + signed_zero, I{}), broadcast<I>(255));
  }

 private:
  static constexpr int signed_zero = 127;
  static constexpr float density = is_signed ? 1 : 2;
  static constexpr float smallest_scale = 0x1p-120F;

  // The number of levels from zero. It is whole at each level and straight between levels, so that
  // rounding it is unbiased.
  template <class F>
  static PUMICE_INLINE F position(F magnitude) {
    // The nearest border between decades, from 1e-6 to 0.1. The bits are logarithm enough for that.
    constexpr float per_bit = 0.30103F / (1 << 23);
    const F logarithm = fma(to_float(magnitude_bits(magnitude)), broadcast<F>(per_bit),
                            broadcast<F>(6.5F - (127 * 0.30103F)));
    const Int<F> border = truncate(min(max(logarithm, F{}), broadcast<F>(5.0F)));
    const F rank = from_bits(as_unsigned(border + (is_signed ? 128 : 129)) << 23);
    // In the lower decade's levels. Its last is at -0.5; the next, where they are five times as far
    // apart, is at 2.5.
    const F relative = magnitude * lookup8({1e6F, 1e5F, 1e4F, 1e3F, 1e2F, 1e1F, 0, 0}, border);
    const F past = (relative - 1.0F) * (rank * (1 / 1.8F));
    const F gap = fma(past, broadcast<F>(1.0F / 3), broadcast<F>(-1.0F / 3));
    const F inner = min(min(past, gap), past * 0.2F) + (rank - (density - 0.5F));
    // The levels 0 and 1 are off that grid.
    const F near_zero = magnitude * (is_signed ? 1 / 5.5e-7F : 1 / 3.25e-7F);
    const F near_one = fma(inner, broadcast<F>(2.0F), broadcast<F>(-127 * density));
    return max(min(inner, near_zero), near_one);
  }
};

}  // namespace pumice::PUMICE_TARGET
