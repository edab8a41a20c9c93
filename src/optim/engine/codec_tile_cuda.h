// A warp's tile of a moment, on its way between storage and floats.
#pragma once

#include "formats/noise.h"
#include "optim/engine/codecs.h"
#include "optim/engine/tile_cuda.h"

namespace pumice::PUMICE_TARGET {

PUMICE_DEVICE_INLINE std::uint32_t noise_of(TileNoise noise, int e) {
  return noise.at(static_cast<std::uint32_t>(TileSpan::place_of(e)));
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

template <class Format, class Element>
PUMICE_DEVICE_INLINE float scale_for_tile(Format codec, std::int32_t largest, Element&& element) {
  const float top = from_bits(as_unsigned(largest));
  if constexpr (NeedsLeast<Format>) {
    LeastMagnitude<float> least(Format::smallest);
    PUMICE_UNROLL
    for (int e = 0; e < lane_elements; ++e) least.add(abs(element(e)));
    return codec.scale_for(max(top, Format::smallest),
                           from_bits(as_unsigned(least.bits(warp_max(least.partial())))));
  } else {
    return codec.scale_for(top);
  }
}

// `largest` has the bits of the tile's largest magnitude. A wide scale must be in place already.
template <class Element>
PUMICE_DEVICE_INLINE void store_moment(const optim::MomentEntry& moment, TileSpan span,
                                       std::int32_t largest, StepNoise step_noise,
                                       Element&& element) {
  RawElements stored;
  if (!moment.is_coded()) {
    PUMICE_UNROLL
    for (int e = 0; e < lane_elements; ++e) stored.set(e, element(e));
    stored.store<4>(moment.values, nullptr, span);
    return;
  }
  with_codec(moment, [&](auto codec) {
    using Format = decltype(codec);
    if constexpr (Encodes<Format>) {
      // Every lane has used the old scale by now, since `largest` depends on all of them.
      float& kept = moment.scale_of(span.index());
      const bool wide = moment.has_wide_scales();
      const float scale = wide ? kept : scale_for_tile(codec, largest, element);
      if (!wide && lane_index() == 0) kept = scale;
      const auto inverse = codec.inverse_of(scale);
      const TileNoise noise(step_noise, span.index(), Format::noise_kind);
      PUMICE_UNROLL
      for (int e = 0; e < lane_elements; ++e) {
        const auto code = codec.encode(element(e), inverse, noise_of(noise, e));
        stored.set(e, static_cast<Format::Code>(code));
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
