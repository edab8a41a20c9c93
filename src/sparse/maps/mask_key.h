// What the CPU's and CUDA's orders of sparse_sort_by_mask share.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace pumice {

constexpr int most_mask_bits = 32;

// A column's mask has a bit for each tap with a neighbour. Beyond 32 taps, successive ones share.
PUMICE_INLINE int mask_bits(std::int64_t taps) {
  return static_cast<int>(smaller(taps, most_mask_bits));
}

PUMICE_INLINE int mask_bit_of(int tap, int taps) {
  return taps <= most_mask_bits ? tap : tap * most_mask_bits / taps;
}

// In the order of the Gray code, successive masks differ in few taps.
PUMICE_INLINE std::int64_t gray_rank(std::int64_t mask) {
  for (int shift = 1; shift < most_mask_bits; shift *= 2) mask ^= mask >> shift;
  return mask;
}

}  // namespace pumice
