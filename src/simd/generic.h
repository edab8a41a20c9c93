// Operations that are written the same way for one lane and for a vector.
#pragma once

#ifdef PUMICE_VECTOR_TARGET
#include "simd/vector.h"
#else
#include "simd/lane.h"
#endif

namespace pumice::PUMICE_TARGET {

// The integer types with as many lanes as F.
template <class F>
using UInt = decltype(to_bits(F{}));
template <class F>
using Int = decltype(as_signed(UInt<F>{}));

// Subtracting zero, unlike adding it, keeps the sign of -0.
template <class V, class Lane>
PUMICE_INLINE V broadcast(Lane value) {
  return value - V{};
}

// `mask` is the result of a comparison.
template <class Mask, class V>
PUMICE_INLINE V select(Mask mask, V if_true, V if_false) {
  return mask ? if_true : if_false;
}

constexpr std::uint32_t sign_bit = 0x80000000U;
constexpr std::int32_t infinity_bits = 0x7F800000;

// Ordered like |x|, with infinity and NaN above every finite value.
template <class F>
PUMICE_INLINE Int<F> magnitude_bits(F x) {
  return as_signed(to_bits(x) & ~sign_bit);
}

template <class F>
PUMICE_INLINE F abs(F x) {
  return from_bits(to_bits(x) & ~sign_bit);
}

// `magnitude` must not be negative.
template <class F>
PUMICE_INLINE F with_sign_bit_of(F magnitude, F sign) {
  return from_bits(to_bits(magnitude) | (to_bits(sign) & sign_bit));
}

// `value` where `count` is positive, and zero where it is zero.
template <class I>
PUMICE_INLINE I unless_zero(I value, I count) {
#ifdef PUMICE_TARGET_AVX2
  // One instruction in place of two.
  if constexpr (sizeof(I) > 4) return with_sign_of(value, count);
#endif
  return select(count == 0, count, value);
}

}  // namespace pumice::PUMICE_TARGET
