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
  stored.load(moment.values, moment.value_bits / 8, nullptr, span);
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
      const auto code = stored.get<typename decltype(codec)::Code>(e);
      element(e) = codec.template decode<float>(code, scale);
    }
  });
  if (span.count == optim::tile_size) return;
  // Code 0, the padding, is not zero in every table.
  PUMICE_UNROLL
  for (int e = 0; e < lane_elements; ++e) {
    if (TileSpan::place_of(e) >= span.count) element(e) = 0;
  }
}

// `largest` has the bits of the tile's largest magnitude. A wide scale must be in place already.
template <class Element>
PUMICE_DEVICE_INLINE void store_moment(const optim::MomentEntry& moment, TileSpan span,
                                       std::int32_t largest, std::uint64_t noise_key,
                                       Element&& element) {
  RawElements stored;
  if (!moment.is_coded()) {
    PUMICE_UNROLL
    for (int e = 0; e < lane_elements; ++e) stored.set(e, element(e));
    stored.store<4>(moment.values, nullptr, span);
    return;
  }
  const TileNoise noise(noise_key, span.index());
  with_codec(moment, [&](auto codec) {
    using Code = decltype(codec)::Code;
    // Every lane has used the old scale by now, since `largest` depends on all of them.
    float& kept = moment.scale_of(span.index());
    const bool wide = moment.has_wide_scales();
    const float scale = wide ? kept : codec.scale_for(from_bits(as_unsigned(largest)));
    if (!wide && lane_index() == 0) kept = scale;
    const float inverse = codec.inverse_of(scale);
    PUMICE_UNROLL
    for (int e = 0; e < lane_elements; ++e) {
      stored.set(e, static_cast<Code>(codec.encode(element(e), inverse, noise_of(noise, e))));
    }
  });
  if (moment.value_bits == 8) {
    stored.store<1>(moment.values, nullptr, span);
  } else {
    stored.store<2>(moment.values, nullptr, span);
  }
}

}  // namespace pumice::PUMICE_TARGET
