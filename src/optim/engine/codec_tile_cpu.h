// A tile's way between a codec's storage and floats.
#pragma once

#include "optim/engine/codecs.h"
#include "optim/engine/tile_cpu.h"

namespace pumice::PUMICE_TARGET {

// Presents a tile's codes one to an element.
template <class Format>
class CodeTile {
 public:
  using Code = Format::Code;

  PUMICE_INLINE CodeTile(void* values, TileSpan span) : access_(values, nullptr, span, buffer_) {}
  [[nodiscard]] PUMICE_INLINE const Code* read() { return access_.read(); }
  [[nodiscard]] PUMICE_INLINE Code* elements() { return access_.elements(); }
  PUMICE_INLINE void write_back() { access_.write_back(); }

 private:
  alignas(64) Code buffer_[optim::tile_size];
  TileAccess<Code> access_;
};

template <Packed Format>
class CodeTile<Format> {
 public:
  PUMICE_INLINE CodeTile(void* values, TileSpan span)
      : stored_(static_cast<std::uint8_t*>(values) + (span.first / 2)), span_(span) {}

  [[nodiscard]] PUMICE_INLINE const std::uint8_t* read() {
    alignas(64) std::uint8_t pairs[pair_count];
    prefetch<pair_count>(stored_);
    if (!span_.full()) memset(pairs, 0, pair_count);
    copy(pairs, stored_);
    for (std::size_t i = 0; i < pair_count; ++i) {
      codes_[2 * i] = pairs[i] & 15;
      codes_[(2 * i) + 1] = pairs[i] >> 4;
    }
    return codes_;
  }
  [[nodiscard]] PUMICE_INLINE std::uint8_t* elements() { return codes_; }
  PUMICE_INLINE void write_back() {
    alignas(64) std::uint8_t pairs[pair_count];
    for (std::size_t i = 0; i < pair_count; ++i) {
      pairs[i] = codes_[2 * i] | (codes_[(2 * i) + 1] << 4);
    }
    copy(stored_, pairs);
  }

 private:
  static constexpr int pair_count = optim::tile_size / 2;

  // A constant size needs no call.
  PUMICE_INLINE void copy(void* to, const void* from) const {
    if (span_.full()) {
      memcpy(to, from, pair_count);
    } else {
      memcpy(to, from, (span_.count + 1) / 2);
    }
  }

  alignas(64) std::uint8_t codes_[optim::tile_size];
  std::uint8_t* stored_;
  TileSpan span_;
};

PUMICE_INLINE Ints load_widened(const std::int16_t* from) {
  return as_signed(load_high_halves(reinterpret_cast<const std::uint16_t*>(from))) >> 16;
}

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

// A tile's noise, for a loop that asks for each vector in turn.
template <int period>
class PeriodicNoise {
 public:
  PUMICE_INLINE explicit PeriodicNoise(TileNoise noise) {
    NoiseStream stream(noise);
    for (UInts& vector : vectors_) vector = stream.next();
  }
  // The `k`th of the four vectors from element `first` on.
  [[nodiscard]] PUMICE_INLINE UInts at(int first, int k) const {
    return vectors_[((count > 4 ? first / lanes : 0) + k) % count];
  }

 private:
  static constexpr int count = period / lanes;
  UInts vectors_[count];
};

template <>
class PeriodicNoise<optim::tile_size> {
 public:
  PUMICE_INLINE explicit PeriodicNoise(TileNoise noise) : stream_(noise) {}
  PUMICE_INLINE UInts at(int /*first*/, int /*k*/) { return stream_.next(); }

 private:
  NoiseStream stream_;
};

template <int noise_shift = 0, class Format, class Encoder>
void encode_tile(const Format codec, const float* values, const Encoder encoder,
                 TileNoise tile_noise, typename Format::Code* out) {
  PeriodicNoise<Format::noise_period> noise(tile_noise);
  for (int i = 0; i < optim::tile_size; i += 4 * lanes) {
    Ints codes[4];
    PUMICE_UNROLL
    for (int k = 0; k < 4; ++k) {
      const int at = i + (k * lanes);
      codes[k] = codec.encode(load(values + at), encoder, noise.at(i, k) >> noise_shift);
    }
    if constexpr (sizeof *out == 1) {
      store_narrowed(out + i, codes);
    } else {
      PUMICE_UNROLL
      for (std::int64_t k = 0; k < 4; k += 2) {
        store_high_halves(reinterpret_cast<std::uint16_t*>(out) + i + (k * lanes),
                          as_unsigned(codes[k]) << 16, as_unsigned(codes[k + 1]) << 16);
      }
    }
  }
}

// Fills all `tile_size` floats of `out`, with zeros beyond the tensor's end.
PUMICE_INLINE void read_coded_tile(const optim::MomentEntry& moment, TileSpan span, float scale,
                                   float* out) {
  with_codec(moment, [&]<class Format>(Format codec) {
    decode_tile(codec, CodeTile<Format>(moment.values, span).read(), scale, out);
  });
  // Code 0, the padding, is not zero in every table.
  for (int i = span.count; i < optim::tile_size; ++i) out[i] = 0;
}

// `largest` has the bits of the values' largest magnitude.
PUMICE_INLINE void write_coded_tile(const optim::MomentEntry& moment, TileSpan span,
                                    const float* values, std::int32_t largest, Rounding rounding) {
  const auto least = [&](float floor) {
    LeastMagnitude<Floats> found(floor);
#pragma GCC unroll 4
    for (int i = 0; i < optim::tile_size; i += lanes) found.add(abs(load(values + i)));
    return found.bits(reduce_max(found.partial()));
  };
  with_codec(moment, [&]<class Format>(Format codec) {
    if constexpr (Encodes<Format>) {
      float& word = moment.scale_of(span.index());
      const auto fitted = fit_tile(codec, moment, word, largest, least, rounding);
      if (!moment.has_wide_scales()) word = fitted.word;
      CodeTile<Format> codes(moment.values, span);
      encode_tile(codec, values, fitted.encoder, rounding.noise, codes.elements());
      codes.write_back();
    }
  });
}

}  // namespace pumice::PUMICE_TARGET
