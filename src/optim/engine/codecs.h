// The arithmetic behind each codec of state_formats.h. A codec's type has the interface of
// formats/tapered.h: `Code`, `noise_period`, `scale_for`, `decode`, `inverse_of` and `encode`.
#pragma once

#include "formats/dynamic.h"
#include "formats/linear.h"
#include "formats/noise.h"
#include "formats/ranged.h"
#include "formats/scaled_code.h"
#include "formats/tapered.h"
#include "optim/engine/moment.h"

namespace pumice::PUMICE_TARGET {

template <class Format>
concept Encodes = requires { Format::noise_period; };
// Two codes share a byte: the earlier element has the low half.
template <class Format>
concept Packed = Format::code_bits == 4;
// It has `fit` in place of `scale_for` and `inverse_of`, and needs the least magnitude that is not
// under its `smallest`.
template <class Format>
concept Ranged = requires { Format::smallest; };

// What a step gives the encoding of one moment's tile.
struct Rounding {
  TileNoise noise;
  // Zero, as outside a step, starts a block's gain afresh.
  float root_kept = 0;
};

// `largest` has the bits of the largest magnitude, and `least(floor)` gives those of the least.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Format, class Least>
PUMICE_INLINE auto fit_tile(Format codec, const optim::MomentEntry& moment, float old_word,
                            std::int32_t largest, Least&& least, Rounding rounding) {
  const float top = from_bits(as_unsigned(largest));
  if constexpr (Ranged<Format>) {
    return codec.fit({.largest = max(top, Format::smallest),
                      .least = from_bits(as_unsigned(least(Format::smallest))),
                      .old_word = old_word,
                      .root_kept = rounding.root_kept,
                      .noise = rounding.noise.at(0U)});
  } else {
    // A wide scale is in place already.
    const float scale = moment.has_wide_scales() ? old_word : codec.scale_for(top);
    return Fitted<float>{.word = scale, .encoder = codec.inverse_of(scale)};
  }
}

// Calls `visit` with the codec of a coded moment. Each call below is one more copy of every loop.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visit>
PUMICE_INLINE void with_codec(const optim::MomentEntry& moment, Visit&& visit) {
  using optim::Codec;
  const Codec codec = moment.codec;
  switch (codec) {
    case Codec::tapered_signed:
    case Codec::ratio8:
      return visit(Tapered{});
    case Codec::tapered_unsigned:
      return visit(TaperedDivisor{});
    case Codec::ratio4:
      return visit(Linear4{});
    case Codec::ranged16:
      return visit(Ranged16{});
    case Codec::root4:
      return visit(RangedRoot<4>{});
    case Codec::root8:
      return visit(RangedRoot<8>{});
    case Codec::root16:
      return visit(RangedRoot<16>{});
    case Codec::dynamic_signed:
    case Codec::dynamic_positive:
      return visit(Dynamic<true>{.keeps_positive = codec == Codec::dynamic_positive});
    case Codec::dynamic_unsigned:
      return visit(Dynamic<false>{.keeps_positive = true});
    case Codec::e4m3_signed:
    case Codec::e4m3_positive:
      return visit(E4M3Code{.keeps_positive = codec == Codec::e4m3_positive});
    case Codec::e5m2_signed:
    case Codec::e5m2_positive:
      return visit(E5M2Code{.keeps_positive = codec == Codec::e5m2_positive});
    case Codec::float16_signed:
    case Codec::float16_positive:
      return visit(Float16Code{.keeps_positive = codec == Codec::float16_positive});
    case Codec::float32:
      return;
  }
}

// The scale of a block that spans several tiles. Only the dynamic code has such blocks.
PUMICE_INLINE float wide_scale_for(float largest) { return Dynamic<true>::scale_for(largest); }

// A relative mean, from and to its stored form. The root is that of the divisor as it is stored,
// and as it was before rounding, so the divisor's rounding leaves their ratio alone.
template <class F>
PUMICE_INLINE F mean_from_ratio(F ratio, F root) {
  return ratio * root;
}
template <class F>
PUMICE_INLINE F ratio_from_mean(F mean, F root) {
  return mean / max(root, broadcast<F>(RangedRoot<8>::smallest_root));
}

// A code cannot hold infinity or NaN, and as a block's scale either would ruin the neighbours. So
// such an element starts afresh, in all its moments: a mean without its divisor would explode.
template <class F>
PUMICE_INLINE void reset_if_not_finite(F* moments, int count) {
  Int<F> largest{};
  for (int m = 0; m < count; ++m) largest = max(largest, magnitude_bits(moments[m]));
  for (int m = 0; m < count; ++m) moments[m] = select(largest < infinity_bits, moments[m], F{});
}

}  // namespace pumice::PUMICE_TARGET
