// A shorter way through the commonest tiles: Adam, with relative state, on contiguous tensors.
//
// The formulas and the resulting bits are those of the general path, but in three loops instead of
// eight, and with one square root instead of four. The loops run on different tiles, which hides
// the wait for each tile's new scales.
#pragma once

#include "optim/engine/codec_tile_cpu.h"
#include "optim/engine/update.h"

namespace pumice::PUMICE_TARGET {

// The sum that `weight_noise` takes.
PUMICE_INLINE std::uint32_t tile_fingerprint(const float* values) {
  std::uint32_t sum = 0;
  for (int i = 0; i < optim::tile_size; ++i) sum += fingerprint(values[i]);
  return sum;
}

template <class Format>
PUMICE_INLINE void store_stochastic(typename Format::Storage* to, const Floats (&x)[4],
                                    const UInts (&noise)[4]) {
  if constexpr (std::is_same_v<Format, BFloat16>) {
    // A NaN that arithmetic on bfloat16 values gives has no low bits that could carry.
    const auto rounded = [&](int k) { return to_bits(x[k]) + (noise[k] >> 16); };
    store_high_halves(to, rounded(0), rounded(1));
    store_high_halves(to + (std::int64_t{2} * lanes), rounded(2), rounded(3));
  } else {
    PUMICE_UNROLL
    for (std::int64_t k = 0; k < 4; ++k) {
      Format::store_exact(to + (k * lanes), Format::stochastic(x[k], noise[k]));
    }
  }
}

template <class Format, class Mean, class Root, bool couples_decay>
class FusedAdam {
 public:
  // Steps the full tiles in [first, end) and returns where it stopped: at the end, or before a tile
  // with a moment that is not finite.
  static std::int64_t run(const optim::Options& options, const optim::ParameterEntry& entry,
                          const optim::Factors& factors, std::int64_t first, std::int64_t end) {
    const FusedAdam adam(options, entry, factors);
    Tile tiles[2];
    Quotients quotients[2];
    const auto advance = [&](std::int64_t at, Tile& tile) {
      return at + tile_size <= end && adam.advance(at, tile);
    };
    const std::int64_t begin = first;
    int turn = 0;
    for (bool ready = advance(first, tiles[0]); ready; turn ^= 1, first += tile_size) {
      ready = advance(first + tile_size, tiles[turn ^ 1]);
      if (first == begin) {
        adam.template finish<true, false>(first, tiles[turn], quotients[turn], quotients[turn ^ 1]);
      } else {
        adam.template finish<true, true>(first, tiles[turn], quotients[turn], quotients[turn ^ 1]);
      }
    }
    if (first != begin) {
      adam.template finish<false, true>(first, tiles[turn], quotients[turn], quotients[turn ^ 1]);
    }
    return first;
  }

 private:
  static constexpr int tile_size = optim::tile_size;
  static constexpr int group = 4 * lanes;
  static constexpr bool is_narrow = sizeof(typename Format::Storage) < sizeof(float);

  struct alignas(64) Tile {
    float means[tile_size];
    float roots[tile_size];
    Root::Encoder encoder{};
    TileNoise noise{0, 0};
    TileNoise weight_noise{0, 0};
  };
  struct alignas(64) Quotients {
    float directions[tile_size];
    float ratios[tile_size];
    float encoder = 0;
    TileNoise noise{0, 0};
    TileNoise weight_noise{0, 0};
  };

  PUMICE_INLINE FusedAdam(const optim::Options& options, const optim::ParameterEntry& entry,
                          const optim::Factors& factors)
      : step_(options, factors),
        factors_(factors),
        weights_(static_cast<Format::Storage*>(entry.weight.data)),
        gradients_(static_cast<const Format::Storage*>(entry.gradient.data)),
        mean_(entry.moments[0]),
        square_(entry.moments[1]) {}

  static PUMICE_INLINE TileSpan span_at(std::int64_t first) {
    return {.first = first, .count = tile_size};
  }

  static PUMICE_INLINE std::uint32_t fingerprint_of(const Format::Storage* stored) {
    if constexpr (std::is_same_v<Format, BFloat16>) {
      // The compiler vectorizes this with 16-bit lanes.
      std::uint16_t sum = 0;
      for (int i = 0; i < tile_size; ++i) sum += stored[i];
      return std::uint32_t{sum} << 3;
    } else {
      alignas(64) float values[tile_size];
      for (int i = 0; i < tile_size; i += lanes) store(values + i, Format::load(stored + i));
      return tile_fingerprint(values);
    }
  }

  // Finds the new moments and, if they are finite, stores the divisors' word.
  PUMICE_INLINE bool advance(std::int64_t first, Tile& tile) const {
    const float& mean_scale = mean_.scales[first / tile_size];
    float& word = square_.scales[first / tile_size];
    // Copies, which stores cannot alias.
    const ElementStep<Adam<false>> step = step_;
    const auto* weights = weights_ + first;
    const auto* gradients = gradients_ + first;
    const float scale = mean_scale;
    const Grid grid = Grid::of(word);
    CodeTile<Mean> mean_tile(mean_.values, span_at(first));
    CodeTile<Root> root_tile(square_.values, span_at(first));
    const auto* ratio_codes = mean_tile.read();
    const auto* root_codes = root_tile.read();
    prefetch_page(weights);
    prefetch_page(gradients);
    prefetch<1>(&mean_scale, 64);
    prefetch<1>(&word, 64);
    Ints largest{};
    LeastMagnitude<Floats> least(Root::smallest);
    for (int begin = 0; begin < tile_size; begin += group) {
      prefetch<group>(gradients + begin);
      if constexpr (!Packed<Root>) {
        prefetch<group>(ratio_codes + begin);
        prefetch<group>(root_codes + begin);
      }
      PUMICE_UNROLL
      for (int k = 0; k < group; k += lanes) {
        const int i = begin + k;
        const auto old_root =
            Root::template decode_root<Floats>(load_widened(root_codes + i), grid);
        const auto ratio = Mean::template decode<Floats>(load_widened(ratio_codes + i), scale);
        Floats moments[] = {mean_from_ratio(ratio, old_root), old_root * old_root};
        step.rule().advance(
            step.input(Format::load(weights + i), Format::load(gradients + i), couples_decay),
            moments);
        store(tile.means + i, moments[0]);
        store(tile.roots + i, sqrt(moments[1]));
        // A mean is finite if its divisor is.
        largest = max(largest, magnitude_bits(moments[1]));
        least.add(moments[1]);
      }
    }
    const std::int32_t top = reduce_max(largest);
    if (top >= infinity_bits) return false;
    tile.noise = {factors_.noise_key, first / tile_size};
    const auto fitted =
        Root::fit({.largest = max(from_bits(as_unsigned(top)), Root::smallest),
                   .least = from_bits(as_unsigned(least.bits(reduce_max(least.partial())))),
                   .old_word = word,
                   .root_kept = factors_.root_kept,
                   .noise = tile.noise.at(0U)});
    word = fitted.word;
    tile.encoder = fitted.encoder;
    if constexpr (is_narrow) {
      tile.weight_noise = weight_noise(factors_, first / tile_size, fingerprint_of(weights),
                                       fingerprint_of(gradients));
    }
    return true;
  }

  // Divides for the tile at `first` and stores its divisors; and stores the weights and ratios of
  // the one before. So no instruction waits long for the divider.
  template <bool divides, bool writes>
  PUMICE_INLINE void finish(std::int64_t first, const Tile& tile, Quotients& fresh,
                            const Quotients& old) const {
    const std::int64_t before = writes ? first - tile_size : first;
    const ElementStep<Adam<false>> step = step_;
    auto* const tile_weights = weights_ + before;
    const auto root_encoder = tile.encoder;
    const float ratio_encoder = old.encoder;
    const PeriodicNoise<Root::noise_period> root_noise(tile.noise);
    const PeriodicNoise<Mean::noise_period> ratio_noise(old.noise);
    NoiseStream stream(old.weight_noise);
    CodeTile<Root> root_tile(square_.values, span_at(first));
    CodeTile<Mean> ratio_tile(mean_.values, span_at(before));
    Ints largest{};
    for (int begin = 0; begin < tile_size; begin += group) {
      Ints codes[4];
      if constexpr (divides) {
        PUMICE_UNROLL
        for (int k = 0; k < 4; ++k) {
          const int i = begin + (k * lanes);
          const Floats mean = load(tile.means + i);
          const Floats root = load(tile.roots + i);
          const Floats ratio = ratio_from_mean(mean, root);
          store(fresh.ratios + i, ratio);
          store(fresh.directions + i, mean / step.rule().divisor.of_root(root));
          largest = max(largest, magnitude_bits(ratio));
          codes[k] = Root::encode_root(root, root_encoder, root_noise.at(begin, k));
        }
        store_narrowed(root_tile.elements() + begin, codes);
      }
      if constexpr (writes) {
        auto* weights = tile_weights + begin;
        prefetch<group>(weights, 5 * tile_size);
        Floats moved[4];
        UInts noise[4];
        PUMICE_UNROLL
        for (int k = 0; k < 4; ++k) {
          const int i = k * lanes;
          moved[k] = step.moved(Format::load(weights + i), load(old.directions + begin + i));
          noise[k] = stream.next();
          codes[k] =
              Mean::encode(load(old.ratios + begin + i), ratio_encoder, ratio_noise.at(begin, k));
        }
        store_stochastic<Format>(weights, moved, noise);
        store_narrowed(ratio_tile.elements() + begin, codes);
      }
    }
    if constexpr (writes) ratio_tile.write_back();
    if constexpr (divides) {
      root_tile.write_back();
      const float scale = Mean::scale_for(from_bits(as_unsigned(reduce_max(largest))));
      mean_.scales[first / tile_size] = scale;
      fresh.encoder = Mean::inverse_of(scale);
      fresh.noise = tile.noise;
      fresh.weight_noise = tile.weight_noise;
    }
  }

  ElementStep<Adam<false>> step_;
  optim::Factors factors_;
  Format::Storage* weights_;
  const Format::Storage* gradients_;
  optim::MomentEntry mean_;
  optim::MomentEntry square_;
};

// Steps as many tiles of [first, end) as it can, and returns where it stopped.
PUMICE_INLINE std::int64_t try_fused_adam(const optim::Options& options,
                                          const optim::ParameterEntry& entry,
                                          const optim::Factors& factors, std::int64_t first,
                                          std::int64_t end) {
  using optim::Codec;
  const auto has = [&](Codec mean, Codec root) {
    return entry.moments[0].codec == mean && entry.moments[1].codec == root;
  };
  const bool suits = options.rule == optim::Rule::adam && !options.amsgrad && !options.skip_zeros &&
                     entry.weight.layout < 0 && entry.gradient.layout < 0 &&
                     entry.weight.dtype == entry.gradient.dtype && entry.weight_scale == nullptr &&
                     entry.weight_remainders == nullptr;
  if (!suits) return first;
  return with_format(entry.weight.dtype, [&]<class Format>(Format) {
    const bool couples_decay = factors.coupled_decay != 0;
    if (has(Codec::ratio8, Codec::root8)) {
      const auto run = couples_decay ? FusedAdam<Format, Tapered, RangedRoot<8>, true>::run
                                     : FusedAdam<Format, Tapered, RangedRoot<8>, false>::run;
      return run(options, entry, factors, first, end);
    }
    if (!has(Codec::ratio4, Codec::root4) || couples_decay) return first;
    return FusedAdam<Format, Linear4, RangedRoot<4>, false>::run(options, entry, factors, first,
                                                                 end);
  });
}

}  // namespace pumice::PUMICE_TARGET
