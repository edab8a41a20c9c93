// Turns lines of a neighbour table into a list of the pairs that they hold, on the CPU.
#pragma once

#include <cstdint>

#include "simd/generic.h"

namespace pumice::PUMICE_TARGET {

template <std::int64_t capacity>
struct Pairs {
  // A whole vector is stored, whatever part of it is kept.
  std::int32_t rows[capacity + lanes];
  std::int32_t columns[capacity + lanes];
  std::int64_t count = 0;

  // Takes `length` entries, and numbers their columns from `first_column`. A row that is not below
  // `row_count` counts as missing.
  PUMICE_INLINE void append(const std::int32_t* entries, std::int64_t length,
                            std::int64_t first_column, std::int64_t row_count) {
    const auto limit = static_cast<std::uint32_t>(row_count);
    std::int64_t listed = count;
    std::int64_t i = 0;
    UInts numbers = lane_indices() + static_cast<std::uint32_t>(first_column);
    for (; i + lanes <= length; i += lanes, numbers += lanes) {
      UInts neighbours;
      memcpy(&neighbours, entries + i, sizeof neighbours);
      const std::uint32_t present = lanes_below(neighbours, limit);
      store_lanes(columns + listed, as_signed(numbers), present);
      listed += store_lanes(rows + listed, as_signed(neighbours), present);
    }
    for (; i < length; ++i) {
      rows[listed] = entries[i];
      columns[listed] = static_cast<std::int32_t>(first_column + i);
      listed += as_unsigned(entries[i]) < limit ? 1 : 0;
    }
    count = listed;
  }
};

}  // namespace pumice::PUMICE_TARGET
