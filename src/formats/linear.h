// A signed 4-bit code, with the interface of formats/tapered.h: value = code * scale, for a code
// from -7 to 7 in two's complement.
#pragma once

#include "formats/block_code.h"

namespace pumice::PUMICE_TARGET {

struct Linear4 {
  using Code = std::uint8_t;
  static constexpr int code_bits = 4;
  static constexpr int noise_period = short_noise_period;

  static PUMICE_INLINE float scale_for(float largest) {
    return scale_word_from(max(largest * ((1.0F + 0x1p-21F) / 7), 0x1p-96F));
  }

  template <class F>
  static PUMICE_INLINE F decode(Int<F> code, float scale) {
    return to_float(as_signed(as_unsigned(code) << 28)) * (0x1p-28F * scale);
  }

  static PUMICE_INLINE float inverse_of(float scale) { return 1 / scale; }

  template <class F>
  static PUMICE_INLINE Int<F> encode(F x, float inverse, UInt<F> noise) {
    const Int<F> steps = truncate(fma(abs(x), broadcast<F>(inverse), fraction_of<F>(noise)));
    return with_sign_of(steps, as_signed(to_bits(x))) & 15;
  }
};

}  // namespace pumice::PUMICE_TARGET
