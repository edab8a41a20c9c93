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

  // For divisors, which unsigned codes always are: a positive value must not become zero.
  bool keeps_positive;

  static PUMICE_INLINE float scale_for(float largest) {
    return largest > 0 ? max(largest, smallest_scale) : 0.0F;
  }

  template <class F>
  static PUMICE_INLINE F decode(Int<F> code, float scale) {
    // Counted from zero, each decade's levels fill a binade. The last entry is for the level 1.
    const Int<F> steps = is_signed ? code - signed_zero : code;
    const UInt<F> rank = to_bits(abs(to_float(steps)) + (density - 0.5F));
    // From 1 to 10 over a decade, and exact.
    const F within =
        fma(from_bits((rank & mantissa_mask) | one_bits), broadcast<F>(9.0F), broadcast<F>(-8.0F));
    const Int<F> exponent = as_signed(rank >> 23);
    constexpr float last = 1 / (1 + (9 / (256 * density)));
    const F decade =
        is_signed ? lookup8({1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, last, 1e-7F}, exponent)
                  : lookup8({1e-7F, 1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, last}, exponent);
    const F level = decade * within * scale;
    const UInt<F> sign = is_signed ? as_unsigned(steps) & sign_bit : UInt<F>{};
    return from_bits(as_unsigned(select(steps == 0, steps, as_signed(to_bits(level)))) | sign);
  }

  static PUMICE_INLINE float inverse_of(float scale) { return 1.0F / max(scale, smallest_scale); }

  template <class F>
  [[nodiscard]] PUMICE_INLINE Int<F> encode(F x, float inverse, UInt<F> noise) const {
    using I = Int<F>;
    const I bits = as_signed(to_bits(x));
    const F rounding = fraction_of<F>(noise) - (density - 0.5F);
    I code = truncate(fma(rank_of(abs(x) * inverse), broadcast<F>(density), rounding));
    // The second term is one for a positive value, else at most zero.
    if (!is_signed || keeps_positive) code = max(code, min(bits, broadcast<I>(1)));
    if constexpr (is_signed) code = max(with_sign_of(code, bits) + signed_zero, I{});
    return min(code, broadcast<I>(255));
  }

 private:
  static constexpr int signed_zero = 127;
  static constexpr float density = is_signed ? 1 : 2;
  static constexpr float smallest_scale = 0x1p-120F;

  // What `decode` calls the rank, divided by the density. It is straight between levels, so that
  // rounding it is unbiased.
  template <class F>
  static PUMICE_INLINE F rank_of(F magnitude) {
    // The nearest border between decades, from 1e-6 to 1, in the low bits of 2^23 + 128 + border.
    // The bits are logarithm enough. The factor, a little under log10(2), switches at about 5.
    constexpr float first = 0x1p23F + 128;
    const F logarithm = fma(to_float(as_signed(to_bits(magnitude))),
                            broadcast<F>(0.2974F * 0x1p-23F), broadcast<F>(first - 32));
    const UInt<F> border = to_bits(max(logarithm, broadcast<F>(first)));
    const F at_border = from_bits(border << 23);
    const F slope = lookup8({2e6F, 4e5F, 8e4F, 16e3F, 32e2F, 64e1F, 128, 0}, as_signed(border));
    const F past = fma(magnitude, slope, -at_border);
    // Above the border, levels are five times as far apart, and the gap across it three times.
    const F gap = fma(past, broadcast<F>(1.0F / 3), broadcast<F>(-0.6F / density));
    const F inner = fma(min(min(past, gap), past * 0.2F), broadcast<F>(1 / 1.8F), at_border);
    // The levels 0 and 1 are off that grid.
    const F near_zero = fma(magnitude, broadcast<F>(is_signed ? 1 / 5.5e-7F : 1 / 6.5e-7F),
                            broadcast<F>(1 - (0.5F / density)));
    constexpr float steep = 64 / 0.45F;
    const F near_one =
        fma(magnitude, broadcast<F>(steep), broadcast<F>(128 + (0.5F / density) - steep));
    return max(min(inner, near_zero), near_one);
  }
};

}  // namespace pumice::PUMICE_TARGET
