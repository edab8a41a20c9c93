// Argument checks for sites, windows and tables. Each throws an ArgumentError.
#pragma once

#include <string_view>

#include "pumice/sparse.h"

namespace pumice {

// Rows are numbered with int32.
void check_row_count(std::string_view op, std::int64_t rows,
                     std::string_view argument = "a tensor");

// The number of cells, which must leave room for a 64-bit key.
std::int64_t checked_volume(std::string_view op, std::span<const std::int64_t> grid);

// Returns the number of cells in the whole batch.
std::int64_t check_grid(std::string_view op, int dimensions, std::int64_t batch_size,
                        const SparseAxes& shape);

// Returns the number of rows.
std::int64_t check_sites(std::string_view op, const SparseSites& sites, Device device);

// Returns the number of taps.
std::int64_t check_window(std::string_view op, const SparseWindow& window, int dimensions);

// Returns the number of columns.
std::int64_t check_table(std::string_view op, const SparseTable& table, Device device);

// CPU kernels write where an order points. One on a card is not read, since that would wait: CUDA
// kernels skip what is no row.
void check_order(std::string_view op, const Buffer& order);

}  // namespace pumice
