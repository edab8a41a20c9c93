// E4M3, E5M2 and float16 as block-scaled codes for optimizer state, with the interface of
// formats/tapered.h: value = stored * scale, where the scale is a power of two.
//
// Values are finite and within the scale's range, so encoding neither saturates nor looks for NaN.
#pragma once

#include "formats/fp8.h"

namespace pumice::PUMICE_TARGET {

template <class Format, int mantissa_bits>
struct ScaledCode {
  using Code = Format::Storage;
  using Stored = Format;
  static constexpr int noise_period = 256;

  // Keeps the inverse finite and decoded values normal.
  static constexpr float smallest_scale = 0x1p-96F;

  // For a divisor: one that is positive must not become zero.
  bool keeps_positive;

  static PUMICE_INLINE float scale_for(float largest) {
    return max(Format::scale_for(largest), smallest_scale);
  }

  template <class F>
  static PUMICE_INLINE F decode(Code code, float scale) {
    return Format::read(code) * scale;
  }

  // What `encode` multiplies by: it counts in units of the smallest normal value.
  static PUMICE_INLINE float inverse_of(float scale) {
    return inverse_of_power(scale) * (1 << (bias - 1));
  }

  // One of the two neighbouring codes, with x as its expectation. It takes the noise's low bits.
  template <class F>
  [[nodiscard]] PUMICE_INLINE Int<F> encode(F x, float inverse, UInt<F> noise) const {
    const F units = abs(x) * inverse;
    // Adding 1 gives subnormals the spacing of the first binade, and doubling moves the normal
    // values out of their way. The float's bits then count codes, with `dropped` bits of fraction.
    const UInt<F> lifted = to_bits(units + max(units, broadcast<F>(1.0F)));
    const UInt<F> fraction = noise & ((1U << dropped) - 1);
    const Int<F> code = as_signed((lifted + fraction - (127U << 23)) >> dropped);
    if (keeps_positive) return max(code, min(magnitude_bits(x), broadcast<Int<F>>(1)));
    return code | as_signed((to_bits(x) & sign_bit) >> (32 - code_bits));
  }

 private:
  static constexpr int code_bits = 8 * sizeof(Code);
  static constexpr int bias = (1 << (code_bits - mantissa_bits - 2)) - 1;
  static constexpr int dropped = 23 - mantissa_bits;
};

using E4M3Code = ScaledCode<E4M3, 3>;
using E5M2Code = ScaledCode<E5M2, 2>;
using Float16Code = ScaledCode<ScaledFloat16, 10>;

}  // namespace pumice::PUMICE_TARGET
