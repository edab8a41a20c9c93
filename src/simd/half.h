// IEEE half precision for one lane: by instruction where the target has one, else by arithmetic.
#pragma once

#include "simd/lane.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#elif defined(__F16C__)
#include <immintrin.h>
#endif

namespace pumice::PUMICE_TARGET {

PUMICE_INLINE float float_from_half(std::uint16_t half) {
#ifdef __CUDACC__
  return __half2float(__ushort_as_half(half));
#elif defined(__F16C__)
  return _cvtsh_ss(half);
#else
  const std::uint32_t sign = (half & 0x8000U) << 16;
  const std::uint32_t magnitude = half & 0x7FFFU;
  if (magnitude < 0x0400)
    return from_bits(sign | to_bits(to_float(as_signed(magnitude)) * 0x1p-24F));
  const std::uint32_t exponent_shift = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  return from_bits(sign | ((magnitude << 13) + (exponent_shift << 23)));
#endif
}

// Rounds to nearest even.
PUMICE_INLINE std::uint16_t half_from_float(float x) {
#ifdef __CUDACC__
  return __half_as_ushort(__float2half_rn(x));
#elif defined(__F16C__)
  return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
#else
  const std::uint32_t sign = (to_bits(x) >> 16) & 0x8000U;
  const std::uint32_t magnitude = to_bits(x) & 0x7FFFFFFFU;
  std::uint32_t half = 0;
  if (magnitude > 0x7F800000U) {
    half = 0x7E00;
  } else if (magnitude >= to_bits(65536.0F)) {
    half = 0x7C00;
  } else if (magnitude < to_bits(0x1p-14F)) {
    // Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition rounds.
    half = to_bits(from_bits(magnitude) + 0.5F) - to_bits(0.5F);
  } else {
    half = (magnitude - ((127U - 15U) << 23) + 0x0FFFU + ((magnitude >> 13) & 1U)) >> 13;
  }
  return static_cast<std::uint16_t>(sign | half);
#endif
}

}  // namespace pumice::PUMICE_TARGET
