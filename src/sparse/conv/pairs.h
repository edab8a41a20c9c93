// Turns a line of a neighbour table into a list of the pairs that it holds.
#pragma once

#include <cstdint>

#include "simd/generic.h"
#include "sparse/conv/jobs.h"

namespace pumice::PUMICE_TARGET {

PUMICE_INLINE std::int64_t row_of_column(const ConvTable& table, std::int64_t column) {
  return table.order == nullptr ? column : table.order[column];
}

template <std::int64_t capacity>
struct Pairs {
  // A whole vector is stored, whatever part of it is kept.
  std::int32_t input_rows[capacity + lanes];
  std::int32_t columns[capacity + lanes];
  std::int64_t count = 0;

  // A row that the input lacks counts as missing.
  PUMICE_INLINE void append(const ConvTable& table, std::int64_t line, std::int64_t begin,
                            std::int64_t end, std::uint32_t rows_of_input) {
    const std::int32_t* rows = table.neighbours + (line * table.columns);
    std::int64_t listed = count;
    std::int64_t column = begin;
    UInts numbers = lane_indices() + static_cast<std::uint32_t>(begin);
    for (; column + lanes <= end; column += lanes, numbers += lanes) {
      UInts neighbours;
      memcpy(&neighbours, rows + column, sizeof neighbours);
      const std::uint32_t present = lanes_below(neighbours, rows_of_input);
      store_lanes(columns + listed, as_signed(numbers), present);
      listed += store_lanes(input_rows + listed, as_signed(neighbours), present);
    }
    for (; column < end; ++column) {
      input_rows[listed] = rows[column];
      columns[listed] = static_cast<std::int32_t>(column);
      listed += as_unsigned(rows[column]) < rows_of_input ? 1 : 0;
    }
    count = listed;
  }
};

}  // namespace pumice::PUMICE_TARGET
