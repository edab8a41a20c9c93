#include "sparse/maps/checks.h"

#include <algorithm>
#include <limits>
#include <string>
#include <vector>

#include "core/checks.h"
#include "pumice/error.h"

namespace pumice {
namespace {

constexpr std::int64_t int32_limit = std::numeric_limits<std::int32_t>::max();
constexpr std::int64_t most_taps = std::int64_t{1} << 16;

std::string axes_text(const SparseAxes& axes, int dimensions) {
  return to_string(std::span(axes).first(dimensions));
}

void check_axes(std::string_view op, std::string_view argument, const SparseAxes& axes,
                int dimensions, std::int64_t least) {
  for (int d = 0; d < dimensions; ++d) {
    if (axes[d] < least || axes[d] > int32_limit) {
      throw ArgumentError(op, argument,
                          "from " + std::to_string(least) + " to 2^31 - 1 on each axis",
                          axes_text(axes, dimensions));
    }
  }
}

}  // namespace

void check_row_count(std::string_view op, std::int64_t rows, std::string_view argument) {
  if (rows > int32_limit) {
    throw ArgumentError(op, argument, "of fewer than 2^31 rows", std::to_string(rows));
  }
}

std::int64_t checked_volume(std::string_view op, std::span<const std::int64_t> grid) {
  std::int64_t volume = 1;
  for (const std::int64_t size : grid) {
    if (size < 0 || size > int32_limit || __builtin_mul_overflow(volume, size, &volume)) {
      throw ArgumentError(op, "the grid", "of fewer than 2^63 cells, and 2^31 an axis",
                          to_string(grid));
    }
  }
  return volume;
}

std::int64_t check_grid(std::string_view op, int dimensions, std::int64_t batch_size,
                        const SparseAxes& shape) {
  if (dimensions < 1 || dimensions > sparse_max_dimensions) {
    throw ArgumentError(op, "spatial_shape", "of 1 to 4 axes", std::to_string(dimensions));
  }
  if (batch_size < 0 || batch_size > int32_limit) {
    throw ArgumentError(op, "batch_size", "from 0 to 2^31 - 1", std::to_string(batch_size));
  }
  check_axes(op, "spatial_shape", shape, dimensions, 1);
  std::array<std::int64_t, 1 + sparse_max_dimensions> grid{batch_size};
  std::ranges::copy(shape, grid.begin() + 1);
  return checked_volume(op, std::span(grid).first(1 + dimensions));
}

std::int64_t check_sites(std::string_view op, const SparseSites& sites, Device device) {
  check_grid(op, sites.dimensions, sites.batch_size, sites.shape);
  const std::int64_t rows = sites.keys.count;
  check_row_count(op, rows);
  check_buffer(op, "keys", sites.keys, DType::int64, rows, device);
  check_buffer(op, "indices", sites.indices, DType::int32, rows * (1 + sites.dimensions), device);
  if (sites.order.present()) check_buffer(op, "order", sites.order, DType::int32, rows, device);
  return rows;
}

std::int64_t check_window(std::string_view op, const SparseWindow& window, int dimensions) {
  check_axes(op, "kernel_size", window.kernel, dimensions, 1);
  check_axes(op, "stride", window.stride, dimensions, 1);
  check_axes(op, "padding", window.padding, dimensions, 0);
  check_axes(op, "dilation", window.dilation, dimensions, 1);
  std::int64_t taps = 1;
  for (int d = 0; d < dimensions; ++d) {
    taps *= window.kernel[d];
    if (taps > most_taps) {
      throw ArgumentError(op, "kernel_size", "of at most " + std::to_string(most_taps) + " taps",
                          axes_text(window.kernel, dimensions));
    }
  }
  return taps;
}

std::int64_t check_table(std::string_view op, const SparseTable& table, Device device) {
  if (table.taps < 1 || table.taps > most_taps) {
    throw ArgumentError(op, "a table", "of 1 to " + std::to_string(most_taps) + " taps",
                        std::to_string(table.taps));
  }
  const std::int64_t columns = table.neighbours.count / table.taps;
  check_row_count(op, columns);
  check_buffer(op, "neighbours", table.neighbours, DType::int32, table.taps * columns, device);
  if (table.order.present()) check_buffer(op, "order", table.order, DType::int32, columns, device);
  return columns;
}

void check_order(std::string_view op, const Buffer& order) {
  if (!order.present() || order.count == 0 || order.device.kind != Device::Kind::cpu) return;
  std::vector<std::uint8_t> seen(order.count);
  for (const std::int32_t row : std::span(static_cast<std::int32_t*>(order.data), order.count)) {
    if (row < 0 || row >= order.count || seen[row] != 0) {
      throw ArgumentError(op, "order", "a permutation of " + std::to_string(order.count) + " rows",
                          "row " + std::to_string(row));
    }
    seen[row] = 1;
  }
}

}  // namespace pumice
