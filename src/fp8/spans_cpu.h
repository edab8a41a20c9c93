// Conversions of up to `span_size` consecutive elements. Formats meet as floats in L1, so the code
// grows with their sum and not their product.
#pragma once

#include "fp8/formulas.h"

namespace pumice::PUMICE_TARGET {

constexpr int span_size = 512;
// Floats and codes in buffers are padded with zeros to a multiple of this.
constexpr int span_step = 4 * lanes;

template <class Format>
void widen_span(float* to, const void* from, int count, float scale) {
  const auto* stored = static_cast<const Format::Storage*>(from);
  for (int i = 0; i < count; i += span_step) {
    PUMICE_UNROLL
    for (int j = 0; j < span_step; j += lanes) {
      store(to + i + j, Format::load(stored + i + j) * scale);
    }
  }
}

inline void widen_span(Encoding encoding, float* to, const void* from, int count, float scale) {
  using Widen = void (*)(float*, const void*, int, float);
  constexpr Widen by_encoding[] = {widen_span<Float32>, widen_span<BFloat16>, widen_span<Float16>,
                                   widen_span<E4M3>, widen_span<E5M2>};
  by_encoding[static_cast<int>(encoding)](to, from, count, scale);
}

// The scaled values from row-major `position` on: in `buffer`, or where they lie.
inline const float* read_span(const EncodedMatrix& matrix, std::int64_t position, int count,
                              float scale, float* buffer) {
  const std::int64_t size = bytes_of(matrix.encoding);
  alignas(64) char packed[span_size * sizeof(float)];
  const void* from = packed;
  if (matrix.strides.rank == 0 && count % span_step == 0) {
    from = static_cast<const char*>(matrix.data) + (position * size);
    if (matrix.encoding == Encoding::float32 && scale == 1) return static_cast<const float*>(from);
  } else {
    gather_strided(packed, matrix.data, matrix.strides, static_cast<int>(size), position, count);
    memset(packed + (count * size), 0, (round_up(count, span_step) - count) * size);
  }
  widen_span(matrix.encoding, buffer, from, count, scale);
  return buffer;
}

// Float32 output is made in place, unless its padding would not fit.
PUMICE_INLINE float* staging_for(void* output, DType dtype, std::int64_t position, int count,
                                 float* buffer) {
  const bool direct = dtype == DType::float32 && count % span_step == 0;
  return direct ? static_cast<float*>(output) + position : buffer;
}

inline void write_span(void* output, DType dtype, std::int64_t position, const float* values,
                       int count) {
  with_format(dtype, [&]<class Format>(Format) {
    auto* to = static_cast<Format::Storage*>(output) + position;
    if (static_cast<const void*>(to) == values) return;
    int i = 0;
    for (; i + lanes <= count; i += lanes) Format::store(to + i, load(values + i));
    for (; i < count; ++i) to[i] = Format::encode(values[i]);
  });
}

template <class Format, bool in_range>
void encode_span(typename Format::Storage* to, const float* values, int count, float inverse) {
  for (int i = 0; i < count; i += span_step) {
    Floats x[4];
    PUMICE_UNROLL
    for (std::int64_t j = 0; j < 4; ++j) x[j] = load(values + i + (j * lanes));
    Format::template store<in_range>(to + i, x, inverse);
  }
}

inline Ints largest_in_span(const float* values, int count, Ints largest) {
  for (int i = 0; i < count; i += span_step) {
    const auto at = [&](std::int64_t j) { return magnitude_bits(load(values + i + (j * lanes))); };
    largest = max(largest, max(max(at(0), at(1)), max(at(2), at(3))));
  }
  return largest;
}

// Calls `visit(position, count)` along one row of a tile.
template <class Visit>
PUMICE_INLINE void for_each_span(const EncodedMatrix& matrix, const CastTile& tile, int row,
                                 Visit visit) {
  const std::int64_t start = ((tile.row + row) * matrix.width) + tile.column;
  for (int column = 0; column < tile.columns; column += span_size) {
    visit(start + column, min(span_size, tile.columns - column));
  }
}

// Whole rows where they are short, and some 64 KB of floats either way.
PUMICE_INLINE CastTiling tiling_by_rows(const EncodedMatrix& matrix) {
  constexpr int elements = 16384;
  const int width = max(static_cast<int>(smaller(matrix.width, elements)), span_step);
  return {elements / width, elements};
}

}  // namespace pumice::PUMICE_TARGET
