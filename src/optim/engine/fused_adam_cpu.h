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

template <class Format, class Mean, class Root, bool couples_decay>
class FusedAdam {
 public:
  // Steps the full tiles in [first, end) and returns where it stopped: at the end, or before a tile
  // with a moment that is not finite.
  static std::int64_t run(const optim::Options& options, const optim::ParameterEntry& entry,
                          const optim::Factors& factors, std::int64_t first, std::int64_t end) {
    const FusedAdam adam(options, entry, factors);
    Tile tiles[2];
    const auto advance = [&](std::int64_t at, Tile& tile) {
      return at + tile_size <= end && adam.advance(at, tile);
    };
    bool ready = advance(first, tiles[0]);
    bool has_ratios = false;
    int turn = 0;
    for (; ready; turn ^= 1, first += tile_size) {
      if (has_ratios) adam.store_ratios(first - tile_size, tiles[turn ^ 1]);
      ready = advance(first + tile_size, tiles[turn ^ 1]);
      adam.move(first, tiles[turn]);
      has_ratios = true;
    }
    if (has_ratios) adam.store_ratios(first - tile_size, tiles[turn ^ 1]);
    return first;
  }

 private:
  static constexpr int tile_size = optim::tile_size;
  static constexpr int group = 4 * lanes;
  static constexpr bool is_narrow = sizeof(typename Format::Storage) < sizeof(float);

  struct alignas(64) Tile {
    float means[tile_size];  // and later their ratios
    float roots[tile_size];
    Root::Encoder root_encoder;
    TileNoise noise{0, 0};
    float ratio_inverse;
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
    const float scale = mean_scale;
    const Grid grid = Grid::of(word);
    CodeTile<Mean> mean_tile(mean_.values, span_at(first));
    CodeTile<Root> root_tile(square_.values, span_at(first));
    const auto* ratio_codes = mean_tile.read();
    const auto* root_codes = root_tile.read();
    prefetch_page(weights_ + first);
    prefetch_page(gradients_ + first);
    prefetch<1>(&mean_scale, 64);
    prefetch<1>(&word, 64);
    UInts largest{};
    LeastMagnitude<Floats> least(Root::smallest_root);
    for (int begin = 0; begin < tile_size; begin += group) {
      prefetch<group>(gradients_ + first + begin);
      if constexpr (!Packed<Root>) {
        prefetch<group>(ratio_codes + begin);
        prefetch<group>(root_codes + begin);
      }
      PUMICE_UNROLL
      for (int k = 0; k < group; k += lanes) {
        const int i = begin + k;
        const std::int64_t at = first + i;
        const auto old_root =
            Root::template decode_root<Floats>(load_widened(root_codes + i), grid);
        const auto ratio = Mean::template decode<Floats>(load_widened(ratio_codes + i), scale);
        Floats moments[] = {mean_from_ratio(ratio, old_root), old_root * old_root};
        step_.rule().advance(
            step_.input(Format::load(weights_ + at), Format::load(gradients_ + at), couples_decay),
            moments);
        const Floats root = sqrt(moments[1]);
        store(tile.means + i, moments[0]);
        store(tile.roots + i, root);
        // Without a sign, so that any NaN counts. A mean is finite if its divisor is.
        largest = select(to_bits(root) > largest, to_bits(root), largest);
        least.add(root);
      }
    }
    const std::int32_t top = reduce_max(as_signed(largest ^ sign_bit)) ^ as_signed(sign_bit);
    if (as_unsigned(top) >= infinity_bits) return false;
    tile.noise = {factors_.noise_key, first / tile_size};
    const auto fitted = Root::fit_roots(
        {.largest = max(from_bits(as_unsigned(top)), Root::smallest_root),
         .least = from_bits(as_unsigned(least.bits(reduce_max(least.partial())))),
         .old_word = word,
         .root_kept = factors_.root_kept,
         .noise = tile.noise.at(0U)});
    word = fitted.word;
    tile.root_encoder = fitted.encoder;
    if constexpr (is_narrow) {
      tile.weight_noise =
          weight_noise(factors_, first / tile_size, fingerprint_of(weights_ + first),
                       fingerprint_of(gradients_ + first));
    }
    return true;
  }

  // Stores the weights, the divisors and the ratios' scale.
  PUMICE_INLINE void move(std::int64_t first, Tile& tile) const {
    const auto encoder = tile.root_encoder;
    const PeriodicNoise<Root::noise_period> noise(tile.noise);
    NoiseStream stream(tile.weight_noise);
    CodeTile<Root> root_tile(square_.values, span_at(first));
    Ints largest{};
    for (int begin = 0; begin < tile_size; begin += group) {
      auto* weights = weights_ + first + begin;
      prefetch<group>(weights, 4 * tile_size);
      Ints codes[4];
      PUMICE_UNROLL
      for (int k = 0; k < 4; ++k) {
        const int i = k * lanes;
        const Floats mean = load(tile.means + begin + i);
        const Floats root = load(tile.roots + begin + i);
        const Floats weight =
            step_.moved(Format::load(weights + i), mean / step_.rule().divisor.of_root(root));
        Format::store_stochastic(weights + i, weight, stream.next());
        const Floats ratio = ratio_from_mean(mean, root);
        store(tile.means + begin + i, ratio);
        largest = max(largest, magnitude_bits(ratio));
        codes[k] = Root::encode_root(root, encoder, noise.at(begin, k));
      }
      store_narrowed(root_tile.elements() + begin, codes);
    }
    root_tile.write_back();
    const float scale = Mean::scale_for(from_bits(as_unsigned(reduce_max(largest))));
    mean_.scales[first / tile_size] = scale;
    tile.ratio_inverse = Mean::inverse_of(scale);
  }

  PUMICE_INLINE void store_ratios(std::int64_t first, const Tile& tile) const {
    CodeTile<Mean> codes(mean_.values, span_at(first));
    encode_tile(Mean{}, tile.means, tile.ratio_inverse, tile.noise, codes.elements());
    codes.write_back();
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
                     entry.weight.dtype == entry.gradient.dtype && entry.weight_scale == nullptr;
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
