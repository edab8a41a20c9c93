// float32, bfloat16 and float16 as storage formats around float arithmetic.
//
// Each format offers, over one lane or a vector:
//   nearest(x)            the closest value that the format holds, ties to even, as a float
//   stochastic(x, noise)  one of the two neighbours of x, with x as its expectation
//   load, store           a vector, on CPU targets; `store` rounds to nearest
//   store_exact           the same for values that the format already holds
//   decode, encode        one lane; `encode` rounds to nearest
#pragma once

#include "pumice/tensor.h"
#include "simd/generic.h"
#include "simd/half.h"

namespace pumice::PUMICE_TARGET {

struct Float32 {
  using Storage = float;

  template <class F>
  static PUMICE_INLINE F nearest(F x) {
    return x;
  }
  template <class F>
  static PUMICE_INLINE F stochastic(F x, UInt<F> /*noise*/) {
    return x;
  }
  static PUMICE_INLINE float decode(Storage stored) { return stored; }
  static PUMICE_INLINE Storage encode(float x) { return x; }
#ifdef PUMICE_VECTOR_TARGET
  static PUMICE_INLINE Floats load(const Storage* from) { return PUMICE_TARGET::load(from); }
  static PUMICE_INLINE void store(Storage* to, Floats x) { PUMICE_TARGET::store(to, x); }
  static PUMICE_INLINE void store_exact(Storage* to, Floats x) { store(to, x); }
#endif
};

// Adds `increment` to the bits of x and clears the `dropped` lowest. A NaN's payload could carry
// into its sign or vanish, so every NaN becomes all ones, which is one in each format.
template <int dropped, class F>
PUMICE_INLINE F round_mantissa(F x, UInt<F> increment) {
  constexpr std::uint32_t kept = ~0U << dropped;
  // NOLINTNEXTLINE(misc-redundant-expression)
  const UInt<F> nan = select(x != x, broadcast<UInt<F>>(~0U), UInt<F>{});
  return from_bits(((to_bits(x) + increment) | nan) & kept);
}

template <int dropped, class F>
PUMICE_INLINE F round_mantissa_to_even(F x) {
  constexpr std::uint32_t just_under_half = (1U << (dropped - 1)) - 1;
  return round_mantissa<dropped>(x, ((to_bits(x) >> dropped) & 1U) + just_under_half);
}

struct BFloat16 {
  using Storage = std::uint16_t;

  template <class F>
  static PUMICE_INLINE F nearest(F x) {
    return round_mantissa_to_even<16>(x);
  }
  template <class F>
  static PUMICE_INLINE F stochastic(F x, UInt<F> noise) {
    return round_mantissa<16>(x, noise >> 16);
  }
  static PUMICE_INLINE float decode(Storage stored) {
    return from_bits(std::uint32_t{stored} << 16);
  }
  static PUMICE_INLINE Storage encode(float x) {
    return static_cast<Storage>(to_bits(nearest(x)) >> 16);
  }
#ifdef PUMICE_VECTOR_TARGET
  static PUMICE_INLINE Floats load(const Storage* from) {
    return from_bits(load_high_halves(from));
  }
  static PUMICE_INLINE void store(Storage* to, Floats x) { store_exact(to, nearest(x)); }
  static PUMICE_INLINE void store_exact(Storage* to, Floats x) {
    store_high_halves(to, to_bits(x));
  }
#endif
};

struct Float16 {
  using Storage = std::uint16_t;

  template <class F>
  static PUMICE_INLINE F nearest(F x) {
    const F magnitude = abs(x);
    // Floats next to 0.5 are as far apart as subnormal halves, so the addition rounds.
    const F rounded = select(magnitude < smallest_normal, (magnitude + 0.5F) - 0.5F,
                             abs(round_mantissa_to_even<13>(magnitude)));
    return with_sign_bit_of(overflowed(rounded), x);
  }
  template <class F>
  static PUMICE_INLINE F stochastic(F x, UInt<F> noise) {
    const F magnitude = abs(x);
    // Subnormals are spaced like the lowest normal binade, so they are rounded there.
    const F lift = select(magnitude < smallest_normal, broadcast<F>(smallest_normal), F{});
    const F rounded = abs(round_mantissa<13>(magnitude + lift, noise >> 19) - lift);
    return with_sign_bit_of(overflowed(rounded), x);
  }
  static PUMICE_INLINE float decode(Storage stored) { return float_from_half(stored); }
  static PUMICE_INLINE Storage encode(float x) { return half_from_float(x); }
#ifdef PUMICE_VECTOR_TARGET
  static PUMICE_INLINE Floats load(const Storage* from) { return load_float16(from); }
  static PUMICE_INLINE void store(Storage* to, Floats x) { store_float16(to, x); }
  static PUMICE_INLINE void store_exact(Storage* to, Floats x) { store(to, x); }
#endif

 private:
  static constexpr float smallest_normal = 0x1p-14F;

  // Scaling sends 2^16 and more to infinity, and is exact below.
  template <class F>
  static PUMICE_INLINE F overflowed(F magnitude) {
    return (magnitude * 0x1p112F) * 0x1p-112F;
  }
};

// Calls `visit(Format{})` for one of the three floating dtypes, which the caller has checked.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visit>
PUMICE_INLINE auto with_format(DType dtype, Visit&& visit) {
  if (dtype == DType::bfloat16) return visit(BFloat16{});
  if (dtype == DType::float16) return visit(Float16{});
  return visit(Float32{});
}

}  // namespace pumice::PUMICE_TARGET
