// Random bits for stochastic rounding, as a pure function of where they are used.
//
// Within one tile, element i gets start + i * stride (mod 2^32), with start and stride hashed from
// the key. Each value is uniform, and steps and tiles are independent, which is all that unbiased
// rounding needs; pairs within a tile are uncorrelated too. It costs one addition a vector.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace pumice {

// The SplitMix64 finalizer over key + index * 2^64 / golden ratio.
PUMICE_INLINE constexpr std::uint64_t derive_key(std::uint64_t key, std::uint64_t index) {
  std::uint64_t x = key + ((index + 1) * 0x9E3779B97F4A7C15ULL);
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL;
  return x ^ (x >> 31);
}

// What a codec is rounded with.
enum class NoiseKind : std::uint8_t {
  by_element,
  by_tile,  // one value for a whole tile, which is as unbiased and costs nothing
  // One value for a tile, which advances by the golden ratio each step. A moment that decays by a
  // hundredth of a code each step then falls a code every hundred steps. With random noise it would
  // do so only on average, and after a spike some elements would recover thousands of steps late.
  even_in_time,
};

// The noise of one tensor's step.
struct StepNoise {
  std::uint64_t key;
  std::uint32_t phase;

  static PUMICE_INLINE constexpr StepNoise of(std::uint64_t identity, std::int64_t step) {
    const std::uint64_t own = derive_key(0, identity);
    return {.key = derive_key(own, step),
            .phase = static_cast<std::uint32_t>(own + (step * 0x9E3779B9ULL))};
  }
};

class TileNoise {
 public:
  PUMICE_INLINE TileNoise(std::uint64_t key, std::uint64_t index) : bits_(derive_key(key, index)) {}

  PUMICE_INLINE TileNoise(StepNoise noise, std::uint64_t index, NoiseKind kind)
      : bits_(kind == NoiseKind::even_in_time ? noise.phase + (index * 0xC13FA9A9U)
                                              : derive_key(noise.key, index)) {
    if (kind != NoiseKind::by_element) bits_ &= 0xFFFFFFFFU;
  }

  [[nodiscard]] PUMICE_INLINE std::uint32_t stride() const {
    return static_cast<std::uint32_t>(bits_ >> 32);
  }

  // `element` is one index or a vector of them.
  template <class U>
  [[nodiscard]] PUMICE_INLINE U at(U element) const {
    return (element * stride()) + static_cast<std::uint32_t>(bits_);
  }

 private:
  std::uint64_t bits_;
};

}  // namespace pumice
