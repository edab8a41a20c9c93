// AVX2 with FMA and F16C. scalar.h documents the interface.
#pragma once

#include <immintrin.h>

#include "simd/lane.h"

namespace pumice::avx2 {

using Floats = float __attribute__((vector_size(32)));
using Ints = std::int32_t __attribute__((vector_size(32)));
using UInts = std::uint32_t __attribute__((vector_size(32)));

PUMICE_INLINE __m256i raw(Ints x) { return bit_cast<__m256i>(x); }
PUMICE_INLINE Ints ints(__m256i x) { return bit_cast<Ints>(x); }

PUMICE_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
PUMICE_INLINE Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }
PUMICE_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
PUMICE_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
PUMICE_INLINE Ints min(Ints a, Ints b) { return ints(_mm256_min_epi32(raw(a), raw(b))); }
PUMICE_INLINE Ints max(Ints a, Ints b) { return ints(_mm256_max_epi32(raw(a), raw(b))); }
PUMICE_INLINE Ints with_sign_of(Ints magnitude, Ints sign) {
  return ints(_mm256_sign_epi32(raw(magnitude), raw(sign)));
}
// The gather instruction is slow on Zen 3, and qemu 7.2 gets it wrong for one index register.
PUMICE_INLINE Floats gather(const float* table, Ints index) {
  return Floats{table[index[0]], table[index[1]], table[index[2]], table[index[3]],
                table[index[4]], table[index[5]], table[index[6]], table[index[7]]};
}

PUMICE_INLINE float reduce_sum(Floats x) {
  __m128 sum = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  sum += _mm_movehl_ps(sum, sum);
  return sum[0] + sum[1];
}
PUMICE_INLINE std::int32_t reduce_max(Ints x) {
  __m128i top = _mm_max_epi32(_mm256_castsi256_si128(raw(x)), _mm256_extracti128_si256(raw(x), 1));
  top = _mm_max_epi32(top, _mm_shuffle_epi32(top, 0x4E));
  return _mm_cvtsi128_si32(_mm_max_epi32(top, _mm_shuffle_epi32(top, 0xB1)));
}

PUMICE_INLINE Ints load_widened(const std::int8_t* from) {
  return ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}
PUMICE_INLINE Ints load_widened(const std::uint8_t* from) {
  return ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
}

// Packing works within 128-bit halves, which leaves groups of four bytes out of order.
PUMICE_INLINE void store_packed_bytes(void* to, __m256i packed) {
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm256_permutevar8x32_epi32(packed, order));
}
PUMICE_INLINE void store_narrowed(std::int8_t* to, const Ints (&x)[4]) {
  store_packed_bytes(to, _mm256_packs_epi16(_mm256_packs_epi32(raw(x[0]), raw(x[1])),
                                            _mm256_packs_epi32(raw(x[2]), raw(x[3]))));
}
PUMICE_INLINE void store_narrowed(std::uint8_t* to, const Ints (&x)[4]) {
  store_packed_bytes(to, _mm256_packus_epi16(_mm256_packs_epi32(raw(x[0]), raw(x[1])),
                                             _mm256_packs_epi32(raw(x[2]), raw(x[3]))));
}

PUMICE_INLINE __m128i load_halves(const std::uint16_t* from) {
  return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
}
PUMICE_INLINE void store_halves(std::uint16_t* to, __m128i halves) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), halves);
}

// Broadcasting is free in the load unit, so this costs one shuffle where widening costs two.
PUMICE_INLINE UInts load_high_halves(const std::uint16_t* from) {
  const __m256i spread =
      _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                       -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  return bit_cast<UInts>(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_halves(from)), spread));
}
PUMICE_INLINE void store_high_halves(std::uint16_t* to, UInts x) {
  const auto low = bit_cast<__m256i>(x >> 16);
  store_halves(to, _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

PUMICE_INLINE Floats load_float16(const std::uint16_t* from) {
  return _mm256_cvtph_ps(load_halves(from));
}
PUMICE_INLINE void store_float16(std::uint16_t* to, Floats x) {
  store_halves(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

PUMICE_INLINE std::uint32_t lanes_below(UInts x, std::uint32_t limit) {
  return _mm256_movemask_ps(bit_cast<__m256>(x < limit));
}
// For each set of lanes, their numbers in order.
struct LaneLists {
  std::uint8_t of[256][8]{};
  constexpr LaneLists() {
    for (unsigned bits = 0; bits < 256; ++bits) {
      int count = 0;
      for (std::uint8_t lane = 0; lane < 8; ++lane) {
        if (((bits >> lane) & 1U) != 0) of[bits][count++] = lane;
      }
    }
  }
};
PUMICE_INLINE int store_lanes(std::int32_t* to, Ints x, std::uint32_t bits) {
  static constexpr LaneLists lists;
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm256_permutevar8x32_epi32(raw(x), raw(load_widened(lists.of[bits]))));
  return __builtin_popcount(bits);
}

// Transposes 4 x 4 floats within each 128-bit half.
PUMICE_INLINE void transpose_fours(Floats (&to)[4], const Floats (&from)[4]) {
  const Floats low[] = {_mm256_unpacklo_ps(from[0], from[1]), _mm256_unpacklo_ps(from[2], from[3])};
  const Floats high[] = {_mm256_unpackhi_ps(from[0], from[1]),
                         _mm256_unpackhi_ps(from[2], from[3])};
  to[0] = _mm256_shuffle_ps(low[0], low[1], 0x44);
  to[1] = _mm256_shuffle_ps(low[0], low[1], 0xEE);
  to[2] = _mm256_shuffle_ps(high[0], high[1], 0x44);
  to[3] = _mm256_shuffle_ps(high[0], high[1], 0xEE);
}
PUMICE_INLINE void load_columns(Floats (&columns)[4], const float* from, std::int64_t stride) {
  Floats rows[4];
  PUMICE_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_loadu2_m128(from + ((i + 4) * stride), from + (i * stride));
  }
  transpose_fours(columns, rows);
}
PUMICE_INLINE void store_columns(float* to, std::int64_t stride, const Floats (&columns)[4]) {
  Floats rows[4];
  transpose_fours(rows, columns);
  PUMICE_UNROLL
  for (int i = 0; i < 4; ++i)
    _mm256_storeu2_m128(to + ((i + 4) * stride), to + (i * stride), rows[i]);
}

}  // namespace pumice::avx2
