// The order of sparse_sort_by_mask, on every back end.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace pumice {

class MaskKey {
 public:
  PUMICE_INLINE explicit MaskKey(std::int64_t taps)
      : taps_(static_cast<int>(taps)), bits_(static_cast<int>(smaller(taps, most_bits))) {}

  // The bit of a column's mask that says whether it has a neighbour at `tap`.
  [[nodiscard]] PUMICE_INLINE int bit_of(int tap) const {
    return taps_ == bits_ ? tap : tap * bits_ / taps_;
  }

  // In the order of the Gray code, successive masks differ in few taps.
  [[nodiscard]] PUMICE_INLINE std::int64_t of(std::int64_t column, std::int64_t mask) const {
    for (int shift = 1; shift < most_bits; shift *= 2) mask ^= mask >> shift;
    return (column / segment_length << bits_) | mask;
  }

  [[nodiscard]] PUMICE_INLINE std::int64_t largest(std::int64_t columns) const {
    return (ceil_div(columns, segment_length) << bits_) - 1;
  }

 private:
  // Beyond this many taps, neighbouring ones share a bit.
  static constexpr int most_bits = 32;
  // Columns stay within their segment, so that the rows which it reads stay in the cache.
  static constexpr std::int64_t segment_length = 16384;

  int taps_;
  int bits_;
};

}  // namespace pumice
