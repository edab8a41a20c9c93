// The SIMD interface for a single lane. Every target has it, CUDA included, so that a formula
// written as a template over F serves `float` and `Floats` alike.
//
// Each operation is exactly rounded and the build forbids contraction, so an element-wise formula
// gives the same bits on every target, but for the sign and payload of a NaN.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "core/portable.h"

namespace pumice::PUMICE_TARGET {

template <class To, class From>
PUMICE_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Wrapping arithmetic and logical shifts use UInt; comparisons and conversions use Int.
PUMICE_INLINE std::uint32_t to_bits(float x) { return bit_cast<std::uint32_t>(x); }
PUMICE_INLINE float from_bits(std::uint32_t bits) { return bit_cast<float>(bits); }
PUMICE_INLINE std::int32_t as_signed(std::uint32_t x) { return static_cast<std::int32_t>(x); }
PUMICE_INLINE std::uint32_t as_unsigned(std::int32_t x) { return static_cast<std::uint32_t>(x); }
PUMICE_INLINE float to_float(std::int32_t x) { return static_cast<float>(x); }
// Rounds towards zero. The result must fit.
PUMICE_INLINE std::int32_t truncate(float x) { return static_cast<std::int32_t>(x); }

PUMICE_INLINE float fma(float a, float b, float c) {
#if defined(__CUDA_ARCH__) || defined(FP_FAST_FMAF)
  return fmaf(a, b, c);
#else
  // The product is exact in double, and libm's emulation is some fifty times slower. Rounding
  // twice goes wrong only when the double lands on a tie between floats, so libm gets just those.
  const double sum = (static_cast<double>(a) * b) + c;
  const bool tie = (bit_cast<std::uint64_t>(sum) & 0x1FFFFFFFU) == 0x10000000U;
  const bool subnormal = fabs(sum) < 0x1p-126 && sum != 0;
  return tie || subnormal ? fmaf(a, b, c) : static_cast<float>(sum);
#endif
}
PUMICE_INLINE float sqrt(float x) { return sqrtf(x); }

// Both return `b` if either is NaN.
PUMICE_INLINE float min(float a, float b) { return a < b ? a : b; }
PUMICE_INLINE float max(float a, float b) { return a > b ? a : b; }
PUMICE_INLINE std::int32_t min(std::int32_t a, std::int32_t b) { return a < b ? a : b; }
PUMICE_INLINE std::int32_t max(std::int32_t a, std::int32_t b) { return a > b ? a : b; }

// `magnitude` negated where `sign` is negative. It must be zero where `sign` is.
PUMICE_INLINE std::int32_t with_sign_of(std::int32_t magnitude, std::int32_t sign) {
  return sign < 0 ? -magnitude : magnitude;
}

// `table` has 256 entries.
PUMICE_INLINE float gather(const float* table, std::int32_t index) { return table[index]; }

}  // namespace pumice::PUMICE_TARGET
