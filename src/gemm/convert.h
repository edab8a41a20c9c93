// Moves values of any floating dtype to and from the floats that tiles compute on.
#pragma once

#include <cstdint>

#include "formats/floating.h"

namespace pumice::PUMICE_TARGET {

PUMICE_INLINE const void* element_at(const void* data, DType dtype, std::int64_t offset) {
  return static_cast<const char*>(data) + (offset * size_of(dtype));
}

PUMICE_INLINE void widen(float* to, const void* from, DType dtype, std::int64_t count) {
  with_format(dtype, [&]<class Format>(Format) {
    const auto* stored = static_cast<const Format::Storage*>(from);
    std::int64_t i = 0;
    for (; i + lanes <= count; i += lanes) store(to + i, Format::load(stored + i));
    for (; i < count; ++i) to[i] = Format::decode(stored[i]);
  });
}

template <class Format>
PUMICE_INLINE void narrow(typename Format::Storage* to, const float* from, std::int64_t count) {
  std::int64_t i = 0;
  for (; i + lanes <= count; i += lanes) Format::store(to + i, load(from + i));
  for (; i < count; ++i) to[i] = Format::encode(from[i]);
}

PUMICE_INLINE void narrow_to(void* data, DType dtype, std::int64_t offset, const float* from,
                             std::int64_t count) {
  with_format(dtype, [&]<class Format>(Format) {
    narrow<Format>(static_cast<Format::Storage*>(data) + offset, from, count);
  });
}

// `count` is a multiple of `lanes`.
PUMICE_INLINE void round_in_place(float* values, DType precision, std::int64_t count) {
  with_format(precision, [&]<class Format>(Format) {
    for (std::int64_t i = 0; i < count; i += lanes) {
      store(values + i, Format::nearest(load(values + i)));
    }
  });
}

// Transposes `lanes` rows of `columns` floats, a multiple of four.
PUMICE_INLINE void transpose_lanes(float* to, std::int64_t to_stride, const float* from,
                                   std::int64_t from_stride, std::int64_t columns) {
  for (std::int64_t column = 0; column < columns; column += 4) {
    Floats four[4];
    load_columns(four, from + column, from_stride);
    PUMICE_UNROLL
    for (int i = 0; i < 4; ++i) store(to + ((column + i) * to_stride), four[i]);
  }
}

}  // namespace pumice::PUMICE_TARGET
