// A caller's indices, and the grid that they must lie in.
#pragma once

#include "core/portable.h"
#include "pumice/sparse.h"

namespace pumice {

PUMICE_INLINE std::int64_t offset_of(const TensorView& indices, std::int64_t row, int column) {
  return (row * indices.strides[0]) + (column * indices.strides[1]);
}

PUMICE_INLINE std::int64_t coordinate(const TensorView& indices, std::int64_t row, int column) {
  const std::int64_t offset = offset_of(indices, row, column);
  return indices.dtype == DType::int64 ? static_cast<const std::int64_t*>(indices.data)[offset]
                                       : static_cast<const std::int32_t*>(indices.data)[offset];
}

PUMICE_INLINE std::int64_t bound_of(const SparseSites& sites, int column) {
  return column == 0 ? sites.batch_size : sites.shape[column - 1];
}

// The batch entry, and then the coordinates.
PUMICE_INLINE std::int32_t* cell_of(const SparseSites& sites, std::int64_t row) {
  return static_cast<std::int32_t*>(sites.indices.data) + (row * (1 + sites.dimensions));
}

PUMICE_INLINE std::int64_t* keys_of(const SparseSites& sites) {
  return static_cast<std::int64_t*>(sites.keys.data);
}

PUMICE_INLINE std::int32_t* integers(const Buffer& buffer) {
  return static_cast<std::int32_t*>(buffer.data);
}

// The row in a place of an order that may be absent.
PUMICE_INLINE std::int32_t row_at(const Buffer& order, std::int64_t place) {
  return order.data == nullptr ? static_cast<std::int32_t>(place) : integers(order)[place];
}

// Writes a row's indices, key and place in the order. Returns whether it is inside the grid.
PUMICE_INLINE bool encode_row(const TensorView& indices, const SparseSites& sites,
                              std::int64_t row) {
  bool inside = true;
  std::uint64_t key = 0;
  for (int column = 0; column <= sites.dimensions; ++column) {
    const auto value = static_cast<std::uint64_t>(coordinate(indices, row, column));
    const auto bound = static_cast<std::uint64_t>(bound_of(sites, column));
    inside &= value < bound;
    key = (key * bound) + value;
    cell_of(sites, row)[column] = static_cast<std::int32_t>(value);
  }
  keys_of(sites)[row] = static_cast<std::int64_t>(key);
  integers(sites.order)[row] = static_cast<std::int32_t>(row);
  return inside;
}

PUMICE_INLINE void decode_row(const SparseSites& sites, std::int64_t row) {
  std::int32_t* const cell = cell_of(sites, row);
  std::int64_t rest = keys_of(sites)[row];
  for (int d = sites.dimensions - 1; d >= 0; --d) {
    cell[1 + d] = static_cast<std::int32_t>(rest % sites.shape[d]);
    rest /= sites.shape[d];
  }
  cell[0] = static_cast<std::int32_t>(rest);
}

}  // namespace pumice
