// The portable target: vectors of one lane. It also documents what each instruction set provides,
// beyond vector forms of fma, sqrt, min, max, with_sign_of and gather.
#pragma once

#include "simd/half.h"
#include "simd/lane.h"

namespace pumice::scalar {

using Floats = float;
using Ints = std::int32_t;
using UInts = std::uint32_t;

PUMICE_INLINE float reduce_sum(Floats x) { return x; }
PUMICE_INLINE std::int32_t reduce_max(Ints x) { return x; }

PUMICE_INLINE Ints load_widened(const std::int8_t* from) { return *from; }
PUMICE_INLINE Ints load_widened(const std::uint8_t* from) { return *from; }

// Four vectors at once, as packing instructions want them. Values saturate.
PUMICE_INLINE void store_narrowed(std::int8_t* to, const Ints (&x)[4]) {
  for (int i = 0; i < 4; ++i) to[i] = static_cast<std::int8_t>(min(max(x[i], -128), 127));
}
PUMICE_INLINE void store_narrowed(std::uint8_t* to, const Ints (&x)[4]) {
  for (int i = 0; i < 4; ++i) to[i] = static_cast<std::uint8_t>(min(max(x[i], 0), 255));
}

// 16-bit values to and from the high half of each lane: bfloat16, truncated.
PUMICE_INLINE UInts load_high_halves(const std::uint16_t* from) { return UInts{*from} << 16; }
PUMICE_INLINE void store_high_halves(std::uint16_t* to, UInts x) {
  *to = static_cast<std::uint16_t>(x >> 16);
}

// IEEE half precision, rounded to nearest even.
PUMICE_INLINE Floats load_float16(const std::uint16_t* from) { return float_from_half(*from); }
PUMICE_INLINE void store_float16(std::uint16_t* to, Floats x) { *to = half_from_float(x); }

// A bit for each lane that is less than `limit`.
PUMICE_INLINE std::uint32_t lanes_below(UInts x, std::uint32_t limit) { return x < limit ? 1 : 0; }
// Stores the lanes whose bits are set, and returns their number. It may write a whole vector.
PUMICE_INLINE int store_lanes(std::int32_t* to, Ints x, std::uint32_t bits) {
  *to = x;
  return static_cast<int>(bits);
}

// The columns of a matrix that has a row of four floats for each lane.
PUMICE_INLINE void load_columns(Floats (&columns)[4], const float* from, std::int64_t /*stride*/) {
  for (int i = 0; i < 4; ++i) columns[i] = from[i];
}
PUMICE_INLINE void store_columns(float* to, std::int64_t /*stride*/, const Floats (&columns)[4]) {
  for (int i = 0; i < 4; ++i) to[i] = columns[i];
}

}  // namespace pumice::scalar
