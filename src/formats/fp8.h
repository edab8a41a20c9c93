// E4M3, E5M2 and float16 under a scale: value = stored * scale.
//
// Encoding multiplies by the scale's inverse, saturates and rounds. Only finite values saturate:
// infinity and NaN are both stored as NaN, so that an overflow upstream stays visible.
//
// Each format offers, over one lane or a vector:
//   scale_for(amax)                    see `ScaledRange`
//   saturated(x, inverse)              the scaled value before it is rounded
//   rounded(x, inverse)                and after, without a code being made
// and, on storage:
//   read(stored), write(x, inverse)    one lane; `read` leaves the scale to the caller
//   load(from), store(to, x, inverse)  on CPU targets, one vector and four vectors
// The 8-bit formats also convert between floats and codes held in integer lanes.
// `in_range` promises that x is finite and will not saturate, which saves the checks.
#pragma once

#include "formats/floating.h"

namespace pumice::PUMICE_TARGET {

// The inverse of a power of two from 2^-126 to 2^126, without a division.
template <class F>
PUMICE_INLINE F inverse_of_power(F scale) {
  return from_bits((254U << 23) - to_bits(scale));
}

template <class F>
PUMICE_INLINE auto is_non_finite(F x) {
  return magnitude_bits(x) >= infinity_bits;
}

template <std::int32_t largest_value>
struct ScaledRange {
  static constexpr float largest = largest_value;

  // The least power of two, from 2^-126 up, under which `amax` does not saturate. It is 1 where
  // `amax` is zero or not finite.
  template <class F>
  static PUMICE_INLINE F scale_for(F amax) {
    const Int<F> bits = magnitude_bits(amax);
    // Subtracting the bits subtracts the exponents; a larger mantissa then rounds the result up.
    const Int<F> quotient = bits - as_signed(to_bits(largest));
    const UInt<F> exponent = as_unsigned(max(quotient, broadcast<Int<F>>(-(126 << 23))));
    const F scale = from_bits((exponent + ((128U << 23) - 1)) & (0xFFU << 23));
    const F one = broadcast<F>(1.0F);
    return select(bits == 0, one, select(is_non_finite(amax), one, scale));
  }

  template <class F>
  static PUMICE_INLINE F saturated(F x, float inverse) {
    const UInt<F> nan = select(is_non_finite(x), broadcast<UInt<F>>(0x7FFFE000U), UInt<F>{});
    return with_sign_bit_of(from_bits(to_bits(clamped_magnitude(x, inverse)) | nan), x);
  }

 protected:
  template <class F>
  static PUMICE_INLINE F clamped_magnitude(F x, float inverse) {
    return min(abs(x) * inverse, broadcast<F>(largest));
  }
};

template <int mantissa_bits, std::int32_t largest_value, std::int32_t first_non_finite_code>
struct Float8 : ScaledRange<largest_value> {
  using Storage = std::uint8_t;

  // `code` is from 0 to 255.
  template <class F>
  static PUMICE_INLINE F decode(Int<F> code) {
    const Int<F> magnitude = code & 0x7F;
    const F as_normal = from_bits((as_unsigned(magnitude) << dropped) + bias_bits);
    // Subnormal codes were given a leading one, which the second term takes away. No subnormal
    // float arises: they are slow, and flushed on request.
    const F finite = min(as_normal, (as_normal - from_bits(smallest_normal_bits)) + as_normal);
    const Int<F> special =
        select(magnitude >= first_non_finite_code, broadcast<Int<F>>(infinity_bits), Int<F>{});
    return from_bits(to_bits(finite) | as_unsigned(special) |
                     (as_unsigned(code ^ magnitude) << 24));
  }

  // Rounds to nearest even.
  template <bool in_range = false, class F>
  static PUMICE_INLINE Int<F> encode(F x, float inverse) {
    const F magnitude = in_range ? abs(x) * inverse : Float8::clamped_magnitude(x, inverse);
    const UInt<F> binade = binade_of(magnitude);
    // The rounder's lowest bits count the codes of the binades below.
    const UInt<F> rounder =
        binade + (binade >> dropped) + (to_rounder - (smallest_normal_bits >> dropped));
    UInt<F> code = to_bits(magnitude + from_bits(rounder)) & 0x7FU;
    if constexpr (!in_range) code |= select(is_non_finite(x), broadcast<UInt<F>>(0x7FU), UInt<F>{});
    return as_signed(code | ((to_bits(x) & sign_bit) >> 24));
  }

  template <class F>
  static PUMICE_INLINE F rounded(F x, float inverse) {
    // x - x is NaN where x is not finite, and zero elsewhere.
    // NOLINTNEXTLINE(misc-redundant-expression)
    const F magnitude = Float8::clamped_magnitude(x, inverse) + (x - x);
    const F rounder = from_bits(binade_of(magnitude) + to_rounder);
    return with_sign_bit_of((magnitude + rounder) - rounder, x);
  }

  static PUMICE_INLINE float read(Storage stored) { return decode<float>(stored); }
  static PUMICE_INLINE Storage write(float x, float inverse) {
    return static_cast<Storage>(encode(x, inverse));
  }
#ifdef PUMICE_VECTOR_TARGET
  static PUMICE_INLINE Floats load(const Storage* from) {
    return decode<Floats>(load_widened(from));
  }
  template <bool in_range = false>
  static PUMICE_INLINE void store(Storage* to, const Floats (&x)[4], float inverse) {
    Ints codes[4];
    PUMICE_UNROLL
    for (int i = 0; i < 4; ++i) codes[i] = encode<in_range>(x[i], inverse);
    store_narrowed(to, codes);
  }
#endif

 private:
  static constexpr int dropped = 23 - mantissa_bits;
  static constexpr std::uint32_t bias = (1U << (6 - mantissa_bits)) - 1;
  static constexpr std::uint32_t bias_bits = (127 - bias) << 23;
  static constexpr std::uint32_t smallest_normal_bits = bias_bits + (1U << 23);
  // Added to a binade's bits, gives a float whose neighbours are as far apart as that binade's
  // codes. So adding that float rounds.
  static constexpr std::uint32_t to_rounder = std::uint32_t{dropped} << 23;

  template <class F>
  static PUMICE_INLINE UInt<F> binade_of(F magnitude) {
    return as_unsigned(max(as_signed(to_bits(magnitude)) & infinity_bits,
                           broadcast<Int<F>>(static_cast<std::int32_t>(smallest_normal_bits))));
  }
};

using E4M3 = Float8<3, 448, 0x7F>;
using E5M2 = Float8<2, 57344, 0x7C>;

// For stochastic rounding, pass `saturated` through Float16::stochastic.
struct ScaledFloat16 : ScaledRange<65504> {
  using Storage = std::uint16_t;

  template <class F>
  static PUMICE_INLINE F rounded(F x, float inverse) {
    return Float16::nearest(saturated(x, inverse));
  }

  static PUMICE_INLINE float read(Storage stored) { return Float16::decode(stored); }
  static PUMICE_INLINE Storage write(float x, float inverse) {
    return Float16::encode(saturated(x, inverse));
  }
#ifdef PUMICE_VECTOR_TARGET
  static PUMICE_INLINE Floats load(const Storage* from) { return Float16::load(from); }
  template <bool in_range = false>
  static PUMICE_INLINE void store(Storage* to, const Floats (&x)[4], float inverse) {
    PUMICE_UNROLL
    for (std::int64_t i = 0; i < 4; ++i) {
      Float16::store(to + (i * lanes), in_range ? x[i] * inverse : saturated(x[i], inverse));
    }
  }
#endif
};

}  // namespace pumice::PUMICE_TARGET
