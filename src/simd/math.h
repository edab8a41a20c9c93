// Elementary functions over one lane or a vector, with the same bits on every target. NaN gives
// NaN. The coefficients are minimax fits of the relative error.
#pragma once

#include "simd/generic.h"

namespace pumice::PUMICE_TARGET {

constexpr float infinity = __builtin_huge_valf();

// The coefficients start with the constant term.
template <class F, class... Higher>
PUMICE_INLINE F polynomial([[maybe_unused]] F x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return broadcast<F>(constant);
  } else {
    return fma(polynomial(x, higher...), x, broadcast<F>(constant));
  }
}

// ln 2 in two parts. The first is short, so its product with an exponent is exact.
constexpr float ln2_high = 0x1.62E4p-1F;
constexpr float ln2_low = 0x1.7F7D1Cp-20F;

// Within 2.2 ulp, and exactly 1 at 0. Below -86.99 it is zero, so never a slow subnormal.
template <class F>
PUMICE_INLINE F exp(F x) {
  x = min(broadcast<F>(89.0F), max(broadcast<F>(-87.25F), x));
  // exp(x) = 2^(n-1) * 2 exp(r). The addition rounds to n and leaves the exponent field of 2^(n-1)
  // in the low bits. That field is 0 at the lower bound, and still finite at the upper one.
  constexpr float rounder = 0x1.8p23F + 126;
  const F shifted = fma(x, broadcast<F>(1.44269502F), broadcast<F>(rounder));
  const F n = shifted - rounder;
  const F r = fma(n, broadcast<F>(-ln2_low), fma(n, broadcast<F>(-ln2_high), x));
  return from_bits(to_bits(shifted) << 23) *
         polynomial(r, 2.0F, 1.9999994F, 0.999982953F, 0.333352983F, 0.0837963149F, 0.0165792406F);
}

// Within 1.5 ulp, for subnormals too.
template <class F>
PUMICE_INLINE F log(F x) {
  const auto subnormal = x < 0x1p-126F;
  const UInt<F> bits = to_bits(select(subnormal, x * 0x1p23F, x));
  // x = 2^n * (1 + f), with 1 + f between the square roots of 1/2 and 2.
  const Int<F> exponent = as_signed(bits - 0x3F3504F3U) >> 23;
  const F f = from_bits(bits - (as_unsigned(exponent) << 23)) - 1.0F;
  const F n = to_float(exponent) - select(subnormal, broadcast<F>(23.0F), F{});
  const F curve = polynomial(f, -0.499999881F, 0.333333254F, -0.250016004F, 0.20002F, -0.166087627F,
                             0.14181219F, -0.132446885F, 0.129084989F, -0.0762286186F);
  const F finite = fma(n, broadcast<F>(ln2_high), f + fma(f * f, curve, n * ln2_low));
  const F not_positive =
      select(x == 0.0F, broadcast<F>(-infinity), broadcast<F>(from_bits(0x7FC00000U)));
  return select(x > 0.0F, select(x < infinity, finite, x), not_positive);
}

// Within 2 ulp.
template <class F>
PUMICE_INLINE F tanh(F x) {
  const F magnitude = abs(x);
  const F square = x * x;
  const F curve = polynomial(square, -0.333332807F, 0.133314088F, -0.0537369177F, 0.0206298362F,
                             -0.00569446804F);
  const F near_zero = fma(magnitude * square, curve, magnitude);
  const F near_one = 1.0F - (2.0F / (exp(magnitude + magnitude) + 1.0F));
  return with_sign_bit_of(select(magnitude < 0.625F, near_zero, near_one), x);
}

// A function and its derivative at one point. The compiler drops the one that is not used.
template <class F>
struct Tangent {
  F value;
  F slope;
};

// 1 / (1 + exp(-x)). Both members keep their relative accuracy in both tails.
template <class F>
PUMICE_INLINE Tangent<F> sigmoid(F x) {
  const F odds = exp(-abs(x));
  const F larger = 1.0F / (1.0F + odds);
  const F lesser = odds * larger;
  return {select(x < 0.0F, lesser, larger), lesser * larger};
}

// The standard normal distribution function and density. Unlike 1 + erf, it does not cancel in the
// lower tail.
template <class F>
PUMICE_INLINE Tangent<F> normal_distribution(F x) {
  const F bell = exp((-0.5F * x) * x);
  const F t = 1.0F / fma(abs(x), broadcast<F>(0.3125F), broadcast<F>(1.0F));
  const F tail = (bell * t) * polynomial(t, 0.124625146F, 0.125593454F, 0.104362033F, 0.127580285F,
                                         -0.0596701428F, 0.224256754F, -0.212357432F, 0.0737749562F,
                                         -0.00816501584F);
  return {select(x < 0.0F, tail, 1.0F - tail), bell * 0.398942292F};
}

}  // namespace pumice::PUMICE_TARGET
