// A tile's way between a codec's storage and floats.
#pragma once

#include "optim/engine/codecs.h"
#include "optim/engine/tile_cpu.h"

namespace pumice::PUMICE_TARGET {

template <class Format>
void decode_tile(const Format codec, const typename Format::Code* codes, float scale, float* out) {
  if constexpr (requires { typename Format::Stored; }) {
    widen_tile<typename Format::Stored>(codes, scale, out);
  } else {
    prefetch<optim::tile_size>(codes);
#pragma GCC unroll 4
    for (int i = 0; i < optim::tile_size; i += lanes) {
      store(out + i, codec.template decode<Floats>(load_widened(codes + i), scale));
    }
  }
}

template <int noise_shift = 0, class Format>
void encode_tile(const Format codec, const float* values, float scale, TileNoise tile_noise,
                 typename Format::Code* out) {
  const float inverse = codec.inverse_of(scale);
  NoiseStream noise(tile_noise);
  for (int i = 0; i < optim::tile_size; i += 4 * lanes) {
    Ints codes[4];
    PUMICE_UNROLL
    for (std::int64_t k = 0; k < 4; ++k) {
      codes[k] = codec.encode(load(values + i + (k * lanes)), inverse, noise.next() >> noise_shift);
    }
    if constexpr (sizeof *out == 1) {
      store_narrowed(out + i, codes);
    } else {
      PUMICE_UNROLL
      for (std::int64_t k = 0; k < 4; ++k) {
        store_high_halves(out + i + (k * lanes), as_unsigned(codes[k]) << 16);
      }
    }
  }
}

// Fills all `tile_size` floats of `out`, with zeros beyond the tensor's end.
PUMICE_INLINE void read_coded_tile(const optim::MomentEntry& moment, TileSpan span, float scale,
                                   float* out) {
  with_codec(moment, [&]<class Format>(Format codec) {
    typename Format::Code padded[optim::tile_size];
    decode_tile(codec, TileAccess(moment.values, nullptr, span, padded).read(), scale, out);
  });
  // Code 0, the padding, is not zero in every table.
  for (int i = span.count; i < optim::tile_size; ++i) out[i] = 0;
}

// `largest` has the bits of the values' largest magnitude. A wide scale must be in place already.
PUMICE_INLINE void write_coded_tile(const optim::MomentEntry& moment, TileSpan span,
                                    const float* values, std::int32_t largest, TileNoise noise) {
  with_codec(moment, [&]<class Format>(Format codec) {
    float& scale = moment.scale_of(span.index());
    if (!moment.has_wide_scales()) scale = codec.scale_for(from_bits(as_unsigned(largest)));
    typename Format::Code padded[optim::tile_size];
    const TileAccess codes(moment.values, nullptr, span, padded);
    encode_tile(codec, values, scale, noise, codes.elements());
    codes.write_back();
  });
}

}  // namespace pumice::PUMICE_TARGET
