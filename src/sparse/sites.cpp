// Between coordinates and sorted keys.
#include <algorithm>
#include <atomic>
#include <string>

#include "core/checks.h"
#include "pumice/sparse.h"
#include "sparse/backend.h"
#include "sparse/map_checks.h"
#include "sparse/radix_sort.h"
#include "sparse/ranges.h"

namespace pumice {
namespace {

// Users meet this operator when they make a tensor.
constexpr std::string_view index_op = "SparseTensor";

std::int64_t coordinate(const TensorView& indices, std::int64_t row, int column) {
  const std::int64_t offset = (row * indices.strides[0]) + (column * indices.strides[1]);
  return indices.dtype == DType::int64 ? static_cast<const std::int64_t*>(indices.data)[offset]
                                       : static_cast<const std::int32_t*>(indices.data)[offset];
}

std::int64_t bound_of(const SparseSites& sites, int column) {
  return column == 0 ? sites.batch_size : sites.shape[column - 1];
}

std::string row_text(const TensorView& indices, std::int64_t row) {
  std::array<std::int64_t, 1 + sparse_max_dimensions> cell{};
  for (int column = 0; column < indices.sizes[1]; ++column) {
    cell[column] = coordinate(indices, row, column);
  }
  return to_string(std::span(cell).first(indices.sizes[1]));
}

void check_arguments(const SparseIndex& arguments) {
  const auto& [indices, allow_duplicates, sites] = arguments;
  sparse_backend(index_op, indices.device);
  if (indices.dtype != DType::int32 && indices.dtype != DType::int64) {
    throw ArgumentError(index_op, "indices", "int32 or int64", to_string(indices.dtype));
  }
  const std::int64_t rows = check_sites(index_op, sites, indices.device);
  if (indices.rank != 2 || indices.sizes[0] != rows || indices.sizes[1] != 1 + sites.dimensions) {
    throw ArgumentError(index_op, "indices",
                        "of shape [rows, " + std::to_string(1 + sites.dimensions) +
                            "], a batch index and then a coordinate for each axis",
                        to_string(indices.shape()));
  }
  check_buffer(index_op, "order", sites.order, DType::int32, rows, indices.device);
}

// Names the first such row, whichever thread met one.
void refuse_row_outside(const TensorView& indices, const SparseSites& sites) {
  for (std::int64_t row = 0; row < indices.sizes[0]; ++row) {
    for (int column = 0; column <= sites.dimensions; ++column) {
      const std::int64_t value = coordinate(indices, row, column);
      const std::int64_t bound = bound_of(sites, column);
      if (value >= 0 && value < bound) continue;
      const std::string axis = std::to_string(column - 1);
      throw ArgumentError(
          index_op,
          (column == 0 ? "the batch index" : "axis " + axis) + " of row " + std::to_string(row),
          "at least 0 and below " + (column == 0 ? "batch_size" : "spatial_shape[" + axis + "]") +
              " = " + std::to_string(bound),
          std::to_string(value) + " in " + row_text(indices, row));
    }
  }
}

void encode(const TensorView& indices, const SparseSites& sites) {
  auto* copy = static_cast<std::int32_t*>(sites.indices.data);
  auto* keys = static_cast<std::int64_t*>(sites.keys.data);
  auto* order = static_cast<std::int32_t*>(sites.order.data);
  const int columns = 1 + sites.dimensions;
  std::atomic<bool> any_outside = false;
  parallel_ranges(sites.keys.count, [&](std::int64_t begin, std::int64_t end) {
    bool outside = false;
    for (std::int64_t row = begin; row < end; ++row) {
      std::uint64_t key = 0;
      for (int column = 0; column < columns; ++column) {
        const auto value = static_cast<std::uint64_t>(coordinate(indices, row, column));
        const auto bound = static_cast<std::uint64_t>(bound_of(sites, column));
        outside |= value >= bound;
        key = (key * bound) + value;
        copy[(row * columns) + column] = static_cast<std::int32_t>(value);
      }
      keys[row] = static_cast<std::int64_t>(key);
      order[row] = static_cast<std::int32_t>(row);
    }
    if (outside) any_outside = true;
  });
  if (any_outside) refuse_row_outside(indices, sites);
}

}  // namespace

std::int64_t workspace_bytes(const SparseIndex& arguments) {
  check_arguments(arguments);
  return arguments.sites.keys.count * (size_of(DType::int64) + size_of(DType::int32));
}

SparseIndexReport sparse_index(const SparseIndex& arguments, const Buffer& workspace,
                               Stream /*stream*/) {
  const auto& [indices, allow_duplicates, sites] = arguments;
  check_workspace(index_op, workspace, workspace_bytes(arguments), indices.device);
  encode(indices, sites);

  const std::int64_t rows = sites.keys.count;
  auto* keys = static_cast<std::int64_t*>(sites.keys.data);
  auto* order = static_cast<std::int32_t*>(sites.order.data);
  SparseIndexReport report{.sorted = std::is_sorted(keys, keys + rows)};
  if (!report.sorted) {
    auto* spare = static_cast<std::int64_t*>(workspace.data);
    radix_sort({.keys = keys, .rows = order},
               {.keys = spare, .rows = reinterpret_cast<std::int32_t*>(spare + rows)}, rows,
               check_grid(index_op, sites.dimensions, sites.batch_size, sites.shape) - 1);
  }
  for (std::int64_t i = 1; i < rows; ++i) report.duplicates += keys[i] == keys[i - 1] ? 1 : 0;
  if (report.duplicates > 0 && !allow_duplicates) {
    const std::int32_t* pair = order + (std::adjacent_find(keys, keys + rows) - keys);
    throw ArgumentError(index_op, "indices", "distinct, or `duplicates` to say how they merge",
                        "rows " + std::to_string(pair[0]) + " and " + std::to_string(pair[1]) +
                            " both at " + row_text(indices, pair[0]) +
                            " (repeated rows: " + std::to_string(report.duplicates) + ")");
  }
  return report;
}

void sparse_decode(const SparseSites& sites, Stream /*stream*/) {
  constexpr std::string_view op = "sparse_decode";
  sparse_backend(op, sites.keys.device);
  const std::int64_t rows = check_sites(op, sites, sites.keys.device);
  if (sites.order.present()) throw ArgumentError(op, "order", "absent", "a buffer");
  const auto* keys = static_cast<const std::int64_t*>(sites.keys.data);
  auto* indices = static_cast<std::int32_t*>(sites.indices.data);
  parallel_ranges(rows, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      std::int32_t* cell = indices + (row * (1 + sites.dimensions));
      std::int64_t rest = keys[row];
      for (int d = sites.dimensions - 1; d >= 0; --d) {
        cell[1 + d] = static_cast<std::int32_t>(rest % sites.shape[d]);
        rest /= sites.shape[d];
      }
      cell[0] = static_cast<std::int32_t>(rest);
    }
  });
}

}  // namespace pumice
