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

class TileNoise {
 public:
  PUMICE_INLINE TileNoise(std::uint64_t key, std::int64_t index) : bits_(derive_key(key, index)) {}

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
