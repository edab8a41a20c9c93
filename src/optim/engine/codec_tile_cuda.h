// A warp's tile of a moment, on its way between storage and floats.
#pragma once

#include "formats/noise.h"
#include "optim/engine/codecs.h"
#include "optim/engine/tile_cuda.h"

namespace pumice::PUMICE_TARGET {

template <int period = optim::tile_size>
PUMICE_DEVICE_INLINE std::uint32_t noise_of(TileNoise noise, int e) {
  return noise.at(static_cast<std::uint32_t>(TileSpan::place_of(e)) % period);
}

PUMICE_DEVICE_INLINE RawElements load_moment(const optim::MomentEntry& moment, TileSpan span) {
  RawElements stored;
  if (moment.value_bits == 4) {
    stored.load_halves_of_bytes(moment.values, span);
  } else {
    stored.load(moment.values, moment.value_bits / 8, nullptr, span);
  }
  return stored;
}

// `element(e)` is a reference to the float for this lane's element `e`.
template <class Element>
PUMICE_DEVICE_INLINE void decode_tile(const optim::MomentEntry& moment, TileSpan span,
                                      const RawElements& stored, float scale, Element&& element) {
  if (!moment.is_coded()) {
    PUMICE_UNROLL
    for (int e = 0; e < lane_elements; ++e) element(e) = stored.get<float>(e);
    return;
  }
  with_codec(moment, [&](auto codec) {
    PUMICE_UNROLL
    for (int e = 0; e < lane_elements; ++e) {
      if constexpr (Packed<decltype(codec)>) {
        element(e) = codec.template decode<float>(stored.half_of_byte(e), scale);
      } else {
        const auto code = stored.get<typename decltype(codec)::Code>(e);
        element(e) = codec.template decode<float>(code, scale);
      }
    }
  });
  if (span.count == optim::tile_size) return;
  // Code 0, the padding, is not zero in every table.
  PUMICE_UNROLL
  for (int e = 0; e < lane_elements; ++e) {
    if (TileSpan::place_of(e) >= span.count) element(e) = 0;
  }
}

// `largest` has the bits of the tile's largest magnitude.
template <class Element>
PUMICE_DEVICE_INLINE void store_moment(const optim::MomentEntry& moment, TileSpan span,
                                       std::int32_t largest, Rounding rounding, Element&& element) {
  RawElements stored;
  if (!moment.is_coded()) {
    PUMICE_UNROLL
    for (int e = 0; e < lane_elements; ++e) stored.set(e, element(e));
    stored.store<4>(moment.values, nullptr, span);
    return;
  }
  const auto least = [&](float floor) {
    LeastMagnitude<float> found(floor);
    PUMICE_UNROLL
    for (int e = 0; e < lane_elements; ++e) found.add(abs(element(e)));
    return found.bits(warp_max(found.partial()));
  };
  with_codec(moment, [&](auto codec) {
    using Format = decltype(codec);
    if constexpr (Encodes<Format>) {
      float& word = moment.scale_of(span.index());
      const auto fitted = fit_tile(codec, moment, word, largest, least, rounding);
      // Every lane must have read the old word.
      warp_barrier();
      if (!moment.has_wide_scales() && lane_index() == 0) word = fitted.word;
      PUMICE_UNROLL
      for (int e = 0; e < lane_elements; ++e) {
        const std::uint32_t noise = noise_of<Format::noise_period>(rounding.noise, e);
        stored.set(e, static_cast<Format::Code>(codec.encode(element(e), fitted.encoder, noise)));
      }
    }
  });
  if (moment.value_bits == 4) {
    stored.store_halves_of_bytes(moment.values, span);
  } else if (moment.value_bits == 8) {
    stored.store<1>(moment.values, nullptr, span);
  } else {
    stored.store<2>(moment.values, nullptr, span);
  }
}

}  // namespace pumice::PUMICE_TARGET
