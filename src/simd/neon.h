// AArch64 Advanced SIMD. scalar.h documents the interface.
#pragma once

#include <arm_neon.h>

#include "simd/lane.h"

namespace pumice::neon {

using Floats = float32x4_t;
using Ints = int32x4_t;
using UInts = uint32x4_t;

PUMICE_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
PUMICE_INLINE Floats sqrt(Floats x) { return vsqrtq_f32(x); }
// FMIN and FMAX treat NaN otherwise than the interface says.
PUMICE_INLINE Floats min(Floats a, Floats b) { return vbslq_f32(vcltq_f32(a, b), a, b); }
PUMICE_INLINE Floats max(Floats a, Floats b) { return vbslq_f32(vcgtq_f32(a, b), a, b); }
PUMICE_INLINE Ints min(Ints a, Ints b) { return vminq_s32(a, b); }
PUMICE_INLINE Ints max(Ints a, Ints b) { return vmaxq_s32(a, b); }
PUMICE_INLINE Ints with_sign_of(Ints magnitude, Ints sign) {
  return vbslq_s32(vcltzq_s32(sign), vnegq_s32(magnitude), magnitude);
}
PUMICE_INLINE Floats gather(const float* table, Ints index) {
  return Floats{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
}

PUMICE_INLINE float reduce_sum(Floats x) { return vaddvq_f32(x); }
PUMICE_INLINE std::int32_t reduce_max(Ints x) { return vmaxvq_s32(x); }

PUMICE_INLINE uint8x8_t load_four_bytes(const void* from) {
  std::uint32_t bytes = 0;
  memcpy(&bytes, from, sizeof bytes);
  return vreinterpret_u8_u32(vdup_n_u32(bytes));
}
PUMICE_INLINE Ints load_widened(const std::int8_t* from) {
  return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_four_bytes(from)))));
}
PUMICE_INLINE Ints load_widened(const std::uint8_t* from) {
  return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(vmovl_u8(load_four_bytes(from)))));
}

PUMICE_INLINE int16x8_t narrowed(Ints low, Ints high) {
  return vqmovn_high_s32(vqmovn_s32(low), high);
}
PUMICE_INLINE void store_narrowed(std::int8_t* to, const Ints (&x)[4]) {
  vst1q_s8(to, vqmovn_high_s16(vqmovn_s16(narrowed(x[0], x[1])), narrowed(x[2], x[3])));
}
PUMICE_INLINE void store_narrowed(std::uint8_t* to, const Ints (&x)[4]) {
  vst1q_u8(to, vqmovun_high_s16(vqmovun_s16(narrowed(x[0], x[1])), narrowed(x[2], x[3])));
}

PUMICE_INLINE UInts load_high_halves(const std::uint16_t* from) {
  return vshll_n_u16(vld1_u16(from), 16);
}
PUMICE_INLINE void store_high_halves(std::uint16_t* to, UInts x) {
  vst1_u16(to, vshrn_n_u32(x, 16));
}

PUMICE_INLINE Floats load_float16(const std::uint16_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}
PUMICE_INLINE void store_float16(std::uint16_t* to, Floats x) {
  vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

PUMICE_INLINE std::uint32_t lanes_below(UInts x, std::uint32_t limit) {
  return vaddvq_u32(vcltq_u32(x, vdupq_n_u32(limit)) & UInts{1, 2, 4, 8});
}
PUMICE_INLINE int store_lanes(std::int32_t* to, Ints x, std::uint32_t bits) {
  int count = 0;
  PUMICE_UNROLL
  for (unsigned lane = 0; lane < 4; ++lane) {
    to[count] = x[lane];
    count += static_cast<int>((bits >> lane) & 1U);
  }
  return count;
}

PUMICE_INLINE void transpose_fours(Floats (&to)[4], const Floats (&from)[4]) {
  const Floats low[] = {vzip1q_f32(from[0], from[2]), vzip1q_f32(from[1], from[3])};
  const Floats high[] = {vzip2q_f32(from[0], from[2]), vzip2q_f32(from[1], from[3])};
  to[0] = vzip1q_f32(low[0], low[1]);
  to[1] = vzip2q_f32(low[0], low[1]);
  to[2] = vzip1q_f32(high[0], high[1]);
  to[3] = vzip2q_f32(high[0], high[1]);
}
PUMICE_INLINE void load_columns(Floats (&columns)[4], const float* from, std::int64_t stride) {
  Floats rows[4];
  for (int i = 0; i < 4; ++i) rows[i] = vld1q_f32(from + (i * stride));
  transpose_fours(columns, rows);
}
PUMICE_INLINE void store_columns(float* to, std::int64_t stride, const Floats (&columns)[4]) {
  Floats rows[4];
  transpose_fours(rows, columns);
  for (int i = 0; i < 4; ++i) vst1q_f32(to + (i * stride), rows[i]);
}

}  // namespace pumice::neon
