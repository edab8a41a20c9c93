// Casts to and from scaled low-precision formats: value = payload * scale.
//
// A scale is the least power of two, from 2^-126 up, under which the largest magnitude (the amax)
// fits the format; it is 1 if the amax is zero or not finite. Rounding is to nearest even. Finite
// values saturate. Infinity and NaN are stored as NaN, and show in the amax.
//
// A row runs along the last dimension. Views may have any strides. Outputs are overwritten, and
// may overlap neither an input nor each other. Scales and amaxes are float32.
#pragma once

#include <cstdint>
#include <optional>

#include "pumice/tensor.h"

namespace pumice {

// Payloads are uint8 for the first two.
enum class ScaledFormat : std::uint8_t { e4m3, e5m2, float16 };

struct CastInput {
  TensorView values;                   // float32, bfloat16 or float16; or a payload
  std::optional<ScaledFormat> format;  // a payload's
  Buffer scale;                        // a payload's; one element
};

struct ScaledCast {
  CastInput input;
  ScaledFormat format = ScaledFormat::e4m3;
  bool per_row = false;
  // `amax` is read, and the input is not measured.
  bool amax_is_given = false;
  // Optional, and not per row: earlier amaxes. Once none is zero the scale comes from their
  // maximum, and the input is read once instead of twice. `amax` is still the input's.
  Buffer history;

  Buffer amax;   // one, or one a row
  Buffer scale;  // likewise
  // Each is optional.
  Buffer payload;
  Buffer transposed;  // the payload as [width, rows]
  Buffer rounded;     // payload * scale, in float32, bfloat16 or float16
};

// output = (payloads[0] * scales[0] + payloads[1] * scales[1] + ...) * factor, in float32 and in
// that order. With one term it is plain decoding.
struct ScaledSum {
  TensorView payloads;
  ScaledFormat format = ScaledFormat::e4m3;
  bool stacked = false;  // the first dimension lists the terms; otherwise there is one
  Buffer scales;         // for each term, one or one a row
  float factor = 1;

  Buffer output;  // float32, bfloat16 or float16
};

void measure_amax(const CastInput& input, bool per_row, const Buffer& amax, Stream stream = {});
void scaled_cast(const ScaledCast& arguments, Stream stream = {});
void scaled_sum(const ScaledSum& arguments, Stream stream = {});

// Puts `amax` first in `history` and drops the oldest. If it is not finite, zeroes the history.
void record_amax(const Buffer& history, const Buffer& amax, Stream stream = {});

}  // namespace pumice
