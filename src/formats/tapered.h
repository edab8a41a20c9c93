// Pumice's block-scaled 8-bit codes: value = level(code) * scale.
//
// level(c) is close to c^2 for the signed code and to c^4 for the unsigned one, so steps are fine
// near a block's largest value while the range is wide (2^14 and 2^32, which match once the square
// root of a second moment is taken). It is the power as a float's bits compute it:
//
//   for |c| = 2^e (1 + f):  level = 2^(P e + floor(P f)) * (1 + frac(P f)),  level(0) = 0
//
// So coding needs shifts, not roots or searches; and as the curve is straight between neighbouring
// codes from P up, stochastic rounding of the code is unbiased in the value itself.
#pragma once

#include <type_traits>

#include "simd/generic.h"

namespace pumice::PUMICE_TARGET {

template <class CodeType>
struct Tapered {
  using Code = CodeType;

  static PUMICE_INLINE float scale_for(float largest) {
    // The margin keeps rounding errors from carrying the largest value past the last code.
    return max(largest * ((1.0F + 0x1p-21F) / top_level), smallest_scale);
  }

  template <class F>
  static PUMICE_INLINE F decode(Int<F> code, float scale) {
    // This exponent becomes that of 2 when multiplied by the power, and zero stays zero.
    const F small = to_float(code) * (is_signed ? 0x1p-63F : 0x1p-95F);
    const UInt<F> bits = to_bits(small);
    return from_bits(is_signed ? bits + (bits & ~sign_bit) : bits << log_power) * (0.5F * scale);
  }

  // What `encode` multiplies by.
  static PUMICE_INLINE float inverse_of(float scale) { return (is_signed ? unit : 1.0F) / scale; }

  // `x` is finite, no larger than the scale allows and, for the unsigned code, not negative.
  template <class F>
  static PUMICE_INLINE Int<F> encode(F x, float inverse, UInt<F> noise) {
    const UInt<F> level = to_bits((is_signed ? abs(x) : x) * inverse);
    constexpr std::uint32_t level_one = is_signed ? unit_bits : one_bits;
    Int<F> root = as_signed((level >> log_power) + (unit_bits - (level_one >> log_power)));
    // Below level 1 the straight line to zero lies under the root, and is the unbiased choice.
    if constexpr (is_signed) root = min(root, as_signed(level));
    const Int<F> fixed_point = truncate(from_bits(as_unsigned(root)));
    const Int<F> code = (fixed_point + as_signed(noise & fraction_mask)) >> fraction_bits;
    const Int<F> bits = as_signed(to_bits(x));
    // Unsigned values are divisors: one that is positive must not become zero.
    return is_signed ? with_sign_of(code, bits) : max(code, min(bits, broadcast<Int<F>>(1)));
  }

 private:
  static constexpr bool is_signed = std::is_signed_v<Code>;
  static constexpr int log_power = is_signed ? 1 : 2;
  static constexpr float top_level = is_signed ? 0x1.F8p13F : 0x1.F8p31F;
  // Keeps the inverse finite and decoded values normal.
  static constexpr float smallest_scale = is_signed ? 0x1p-100F : 0x1p-120F;

  static constexpr int fraction_bits = 22;
  static constexpr std::uint32_t fraction_mask = (1U << fraction_bits) - 1;
  static constexpr float unit = 1 << fraction_bits;
  static constexpr std::uint32_t one_bits = 127U << 23;
  static constexpr std::uint32_t unit_bits = (127U + fraction_bits) << 23;
};

}  // namespace pumice::PUMICE_TARGET
