// Marks for code that is compiled for several targets.
#pragma once

#include <cstdint>

// Forced inlining is also a matter of safety: the linker keeps one copy of a shared inline
// function, and it may be the one compiled for AVX-512.
#ifdef __CUDACC__
#define PUMICE_INLINE __host__ __device__ __forceinline__
#define PUMICE_UNROLL _Pragma("unroll")
#define PUMICE_NO_UNROLL _Pragma("unroll 1")
#else
#define PUMICE_INLINE inline __attribute__((always_inline))
#define PUMICE_UNROLL _Pragma("GCC unroll 16")
#define PUMICE_NO_UNROLL
#endif

namespace pumice {

PUMICE_INLINE constexpr std::int64_t ceil_div(std::int64_t value, std::int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

PUMICE_INLINE constexpr std::int64_t round_up(std::int64_t value, std::int64_t multiple) {
  return ceil_div(value, multiple) * multiple;
}

// std::min is not available in device code.
PUMICE_INLINE constexpr std::int64_t smaller(std::int64_t a, std::int64_t b) {
  return a < b ? a : b;
}

}  // namespace pumice
