// Pumice's signed 8-bit code: value = level(code) * scale.
//
// level(c) is close to c^2, so steps are fine near a block's largest value while the range is wide
// (2^14). It is the square as a float's bits compute it:
//
//   for |c| = 2^e (1 + f):  level = 2^(2 e + floor(2 f)) * (1 + frac(2 f)),  level(0) = 0
//
// So coding needs shifts, not roots or searches; and as the curve is straight between neighbouring
// codes from 2 up, stochastic rounding of the code is unbiased in the value itself.
#pragma once

#include "formats/block_code.h"

namespace pumice::PUMICE_TARGET {

struct Tapered {
  using Code = std::int8_t;
  static constexpr int noise_period = short_noise_period;

  static PUMICE_INLINE float scale_for(float largest) {
    // The margin keeps rounding errors from carrying the largest value past the last code.
    return scale_word_from(max(largest * ((1.0F + 0x1p-21F) / top_level), smallest_scale));
  }

  template <class F>
  static PUMICE_INLINE F decode(Int<F> code, float scale) {
    // This exponent becomes that of 2 when it is doubled, and zero stays zero.
    const UInt<F> bits = to_bits(to_float(code) * 0x1p-63F);
    return from_bits(bits + (bits & ~sign_bit)) * (0.5F * scale);
  }

  // What `encode` multiplies by.
  static PUMICE_INLINE float inverse_of(float scale) { return 1 / scale; }

  // `x` is finite, and no larger than the scale allows.
  template <class F>
  static PUMICE_INLINE Int<F> encode(F x, float inverse, UInt<F> noise) {
    const UInt<F> level = to_bits(abs(x) * inverse);
    // Below level 1 the straight line to zero lies under the root, and is the unbiased choice.
    const Int<F> root = min(as_signed((level >> 1) + (one_bits >> 1)), as_signed(level));
    return with_sign_of(truncate(from_bits(as_unsigned(root)) + fraction_of<F>(noise)),
                        as_signed(to_bits(x)));
  }

 private:
  static constexpr float top_level = 0x1.F8p13F;
  // Keeps the inverse finite and decoded values normal.
  static constexpr float smallest_scale = 0x1p-100F;
};

// The divisors of checkpoint format 1, which are only read: the same with c^4 for c^2.
struct TaperedDivisor {
  using Code = std::uint8_t;

  template <class F>
  static PUMICE_INLINE F decode(Int<F> code, float scale) {
    return from_bits(to_bits(to_float(code) * 0x1p-95F) << 2) * (0.5F * scale);
  }
};

}  // namespace pumice::PUMICE_TARGET
