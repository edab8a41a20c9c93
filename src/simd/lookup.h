// A table of eight constants, which stays in registers.
#pragma once

#include "simd/generic.h"

namespace pumice::PUMICE_TARGET {

// Only the three low bits of an index count.
template <class I>
PUMICE_INLINE auto lookup8(const float (&table)[8], I index) {
  using F = decltype(to_float(index));
#if defined(PUMICE_TARGET_AVX2)
  if constexpr (sizeof(I) > 4) return F(_mm256_permutevar8x32_ps(load(table), raw(index)));
#elif defined(PUMICE_TARGET_AVX512)
  if constexpr (sizeof(I) > 4) {
    const F twice{table[0], table[1], table[2], table[3], table[4], table[5], table[6], table[7],
                  table[0], table[1], table[2], table[3], table[4], table[5], table[6], table[7]};
    return F(_mm512_maskz_permutexvar_ps(0xFFFF, raw(index), twice));
  }
#endif
  const auto pair = [&](int at) {
    return select((index & 1) == 0, broadcast<F>(table[at]), broadcast<F>(table[at + 1]));
  };
  const auto four = [&](int at) { return select((index & 2) == 0, pair(at), pair(at + 2)); };
  return select((index & 4) == 0, four(0), four(4));
}

}  // namespace pumice::PUMICE_TARGET
