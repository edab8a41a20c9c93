// A shorter way through the commonest tiles: Adam, with 8-bit state, on contiguous tensors.
//
// The formulas and the resulting bits are those of the general path, but in two loops instead of
// five. One takes the square root and the other divides, so that both have work to do while the
// divider is busy, and no chain of dependent instructions is long enough to fill the scheduler.
// The first runs a tile ahead of the second, which hides the wait for the new scales.
#pragma once

#include "optim/engine/tile_cpu.h"
#include "optim/engine/update.h"

namespace pumice::PUMICE_TARGET {

template <class Format, bool couples_decay>
class FusedAdam {
 public:
  // Steps the full tiles in [first, end) and returns where it stopped: at the end, or before a tile
  // with a moment that is not finite.
  static std::int64_t run(const optim::Options& options, const optim::ParameterEntry& entry,
                          const optim::Factors& factors, std::int64_t first, std::int64_t end) {
    const FusedAdam adam(options, entry, factors);
    Advanced tiles[2];
    bool ready = first + tile_size <= end && adam.advance(first, tiles[0]);
    for (int turn = 0; ready; turn ^= 1, first += tile_size) {
      const std::int64_t next = first + tile_size;
      ready = next + tile_size <= end && adam.advance(next, tiles[turn ^ 1]);
      adam.finish(first, tiles[turn], noise_for(factors, first / tile_size));
    }
    return first;
  }

 private:
  using Mean = Tapered<std::int8_t>;
  using Square = Tapered<std::uint8_t>;
  static constexpr int tile_size = optim::tile_size;
  static constexpr int group = 4 * lanes;

  struct alignas(64) Advanced {
    float means[tile_size];
    float squares[tile_size];
    float divisors[tile_size];
    float mean_inverse;
    float square_inverse;
  };

  PUMICE_INLINE FusedAdam(const optim::Options& options, const optim::ParameterEntry& entry,
                          const optim::Factors& factors)
      : step_(options, factors),
        weights_(static_cast<Format::Storage*>(entry.weight.data)),
        gradients_(static_cast<const Format::Storage*>(entry.gradient.data)),
        mean_codes_(static_cast<Mean::Code*>(entry.moments[0].values)),
        square_codes_(static_cast<Square::Code*>(entry.moments[1].values)),
        mean_scales_(entry.moments[0].scales),
        square_scales_(entry.moments[1].scales) {}

  // Finds the new moments and, if they are finite, stores their scales.
  PUMICE_INLINE bool advance(std::int64_t first, Advanced& tile) const {
    float& mean_scale = mean_scales_[first / tile_size];
    float& square_scale = square_scales_[first / tile_size];
    const float old_scales[] = {mean_scale, square_scale};
    prefetch_page(weights_ + first);
    prefetch_page(gradients_ + first);
    prefetch<1>(&mean_scale, 64);
    prefetch<1>(&square_scale, 64);
    Ints largest[2]{};
    for (int begin = 0; begin < tile_size; begin += group) {
      prefetch<group>(gradients_ + first + begin);
      PUMICE_UNROLL
      for (int k = 0; k < group; k += lanes) {
        const int i = begin + k;
        const std::int64_t at = first + i;
        Floats moments[] = {
            Mean::decode<Floats>(load_widened(mean_codes_ + at), old_scales[0]),
            Square::decode<Floats>(load_widened(square_codes_ + at), old_scales[1])};
        step_.rule().advance(
            step_.input(Format::load(weights_ + at), Format::load(gradients_ + at), couples_decay),
            moments);
        store(tile.means + i, moments[0]);
        store(tile.squares + i, moments[1]);
        store(tile.divisors + i, step_.rule().divisor.of(moments[1]));
        for (int m = 0; m < 2; ++m) largest[m] = max(largest[m], magnitude_bits(moments[m]));
      }
    }
    const std::int32_t top_mean = reduce_max(largest[0]);
    const std::int32_t top_square = reduce_max(largest[1]);
    if (max(top_mean, top_square) >= infinity_bits) return false;
    const float scales[] = {Mean::scale_for(from_bits(as_unsigned(top_mean))),
                            Square::scale_for(from_bits(as_unsigned(top_square)))};
    mean_scale = scales[0];
    square_scale = scales[1];
    tile.mean_inverse = Mean::inverse_of(scales[0]);
    tile.square_inverse = Square::inverse_of(scales[1]);
    return true;
  }

  PUMICE_INLINE void finish(std::int64_t first, const Advanced& tile, TileNoise tile_noise) const {
    const float inverses[] = {tile.mean_inverse, tile.square_inverse};
    NoiseStream stream(tile_noise);
    for (int begin = 0; begin < tile_size; begin += group) {
      const std::int64_t at = first + begin;
      prefetch<group>(weights_ + at);
      prefetch<group>(mean_codes_ + at);
      prefetch<group>(square_codes_ + at);
      Ints means[4];
      Ints squares[4];
      PUMICE_UNROLL
      for (int k = 0; k < 4; ++k) {
        const int i = k * lanes;
        const Floats moments[] = {load(tile.means + begin + i), load(tile.squares + begin + i)};
        const UInts noise = stream.next();
        const Floats weight = step_.moved(Format::load(weights_ + at + i),
                                          moments[0] / load(tile.divisors + begin + i));
        Format::store_exact(weights_ + at + i, Format::stochastic(weight, noise));
        means[k] = Mean::encode(moments[0], inverses[0], noise);
        squares[k] = Square::encode(moments[1], inverses[1], noise);
      }
      store_narrowed(mean_codes_ + at, means);
      store_narrowed(square_codes_ + at, squares);
    }
  }

  ElementStep<Adam<false>> step_;
  Format::Storage* weights_;
  const Format::Storage* gradients_;
  Mean::Code* mean_codes_;
  Square::Code* square_codes_;
  float* mean_scales_;
  float* square_scales_;
};

// Steps as many tiles of [first, end) as it can, and returns where it stopped.
PUMICE_INLINE std::int64_t try_fused_adam(const optim::Options& options,
                                          const optim::ParameterEntry& entry,
                                          const optim::Factors& factors, std::int64_t first,
                                          std::int64_t end) {
  const bool suits = options.rule == optim::Rule::adam && !options.amsgrad && !options.skip_zeros &&
                     entry.moments[0].codec == optim::Codec::tapered_signed &&
                     entry.moments[1].codec == optim::Codec::tapered_unsigned &&
                     entry.weight.layout < 0 && entry.gradient.layout < 0 &&
                     entry.weight.dtype == entry.gradient.dtype && entry.weight_scale == nullptr;
  if (!suits) return first;
  return with_format(entry.weight.dtype, [&]<class Format>(Format) {
    const auto run =
        factors.coupled_decay != 0 ? FusedAdam<Format, true>::run : FusedAdam<Format, false>::run;
    return run(options, entry, factors, first, end);
  });
}

}  // namespace pumice::PUMICE_TARGET
