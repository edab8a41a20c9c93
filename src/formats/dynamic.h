// bitsandbytes' "dynamic" 8-bit code: value = table[code] * scale, with scale the largest
// magnitude.
//
// The table holds 0, 1 and, in decade i = 0..6, K evenly spaced values between 10^(i-7) and
// 10^(i-6): K = 2^i and their negatives if signed, else K = 2^(i+1). A value's position in it is
// therefore a concave, piecewise linear function, and no search is needed.
#pragma once

#include "simd/generic.h"

namespace pumice::PUMICE_TARGET {

struct Dynamic {
  using Code = std::uint8_t;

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
    const F scaled = x * inverse;
    const F rank = decade_rank(abs(scaled));
    const F position =
        is_signed ? with_sign_bit_of(rank - 0.5F, scaled) + signed_zero : (rank * 2.0F) - 1.5F;
    const I below = min(max(truncate(position), I{}), broadcast<I>(254));
    const F low = gather(table, below);
    const F high = gather(table + 1, below);
    const F threshold = to_float(as_signed(noise & 0x3FFFFFU)) * 0x1p-22F * (high - low);
    const I code = select(scaled - low > threshold, below + 1, below);
    if (!keeps_positive) return code;
    const I first_positive = broadcast<I>(is_signed ? static_cast<int>(signed_zero) + 1 : 1);
    return select(x > 0.0F, max(code, first_positive), code);
  }

 private:
  static constexpr float signed_zero = 127;
  static constexpr float smallest_scale = 0x1p-120F;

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
