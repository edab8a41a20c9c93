// `Floats`, `Ints` and `UInts`: the widest vectors of the CPU target being compiled. They are
// compiler vector extensions, so operators and comparisons work on them; the header of each
// instruction set adds what those cannot say, or say slowly.
#pragma once

#include "simd/lane.h"

#if defined(PUMICE_TARGET_AVX512)
#include "simd/avx512.h"
#elif defined(PUMICE_TARGET_AVX2)
#include "simd/avx2.h"
#elif defined(PUMICE_TARGET_NEON)
#include "simd/neon.h"
#else
#include "simd/scalar.h"
#endif

namespace pumice::PUMICE_TARGET {

// NOLINTNEXTLINE(bugprone-sizeof-expression,misc-redundant-expression)
constexpr int lanes = sizeof(Floats) / sizeof(float);

// No load or store needs alignment.
PUMICE_INLINE Floats load(const float* from) {
  Floats x;
  memcpy(&x, from, sizeof x);
  return x;
}
PUMICE_INLINE void store(float* to, Floats x) { memcpy(to, &x, sizeof x); }

PUMICE_INLINE UInts lane_indices() {
  std::uint32_t indices[lanes];
  for (int i = 0; i < lanes; ++i) indices[i] = i;
  UInts x;
  memcpy(&x, indices, sizeof x);
  return x;
}

#ifndef PUMICE_TARGET_SCALAR
PUMICE_INLINE UInts to_bits(Floats x) { return bit_cast<UInts>(x); }
PUMICE_INLINE Floats from_bits(UInts bits) { return bit_cast<Floats>(bits); }
PUMICE_INLINE Ints as_signed(UInts x) { return bit_cast<Ints>(x); }
PUMICE_INLINE UInts as_unsigned(Ints x) { return bit_cast<UInts>(x); }
PUMICE_INLINE Floats to_float(Ints x) { return __builtin_convertvector(x, Floats); }
PUMICE_INLINE Ints truncate(Floats x) { return __builtin_convertvector(x, Ints); }
#endif

}  // namespace pumice::PUMICE_TARGET
