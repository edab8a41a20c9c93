// Between coordinates and sorted keys.
#include <algorithm>
#include <atomic>
#include <string>

#include "core/checks.h"
#include "pumice/error.h"
#include "pumice/sparse.h"
#include "sparse/calls.h"
#include "sparse/maps/checks.h"
#include "sparse/maps/coordinates.h"
#include "sparse/maps/radix_sort.h"
#include "sparse/maps/spread.h"
#include "sparse/ranges.h"

namespace pumice {
namespace {

// Users meet this operator when they make a tensor.
constexpr std::string_view index_op = "SparseTensor";

using Cell = std::array<std::int64_t, 1 + sparse_max_dimensions>;

Cell read_cell(const Target& target, const TensorView& indices, std::int64_t row) {
  Cell cell{};
  for (int column = 0; column < indices.sizes[1]; ++column) {
    const std::int64_t offset = offset_of(indices, row, column);
    cell[column] = indices.dtype == DType::int64
                       ? target.read(static_cast<const std::int64_t*>(indices.data) + offset)
                       : target.read(static_cast<const std::int32_t*>(indices.data) + offset);
  }
  return cell;
}

void check_indices(const TensorView& indices, const SparseSites& sites) {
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
}

std::int64_t cells_of(const SparseSites& sites) {
  return check_grid(index_op, sites.dimensions, sites.batch_size, sites.shape);
}

void refuse_if_outside(const Cell& cell, std::int64_t row, const SparseSites& sites) {
  for (int column = 0; column <= sites.dimensions; ++column) {
    const std::int64_t bound = bound_of(sites, column);
    if (cell[column] >= 0 && cell[column] < bound) continue;
    const std::string axis = std::to_string(column - 1);
    throw ArgumentError(
        index_op,
        (column == 0 ? "the batch index" : "axis " + axis) + " of row " + std::to_string(row),
        "at least 0 and below " + (column == 0 ? "batch_size" : "spatial_shape[" + axis + "]") +
            " = " + std::to_string(bound),
        std::to_string(cell[column]) + " in " +
            to_string(std::span(cell).first(1 + sites.dimensions)));
  }
}

// Returns the first row outside the grid, whichever thread met it, or else the number of rows.
std::int64_t encode(const TensorView& indices, const SparseSites& sites) {
  const std::int64_t rows = sites.keys.count;
  std::atomic<bool> all_inside = true;
  parallel_ranges(rows, [&](std::int64_t begin, std::int64_t end) {
    bool inside = true;
    for (std::int64_t row = begin; row < end; ++row) inside &= encode_row(indices, sites, row);
    if (!inside) all_inside = false;
  });
  std::int64_t row = all_inside ? rows : 0;
  while (row < rows && encode_row(indices, sites, row)) ++row;
  return row;
}

MapReport index_on_cpu(const SparseIndex& arguments, const Buffer& workspace) {
  const SparseSites& sites = arguments.sites;
  const std::int64_t rows = sites.keys.count;
  MapReport report{.first_outside_from_end =
                       static_cast<std::int32_t>(rows - encode(arguments.indices, sites))};
  if (report.first_outside_from_end != 0) return report;
  std::int64_t* const keys = keys_of(sites);
  if (!std::is_sorted(keys, keys + rows)) {
    report.unsorted = 1;
    auto* spare = static_cast<std::int64_t*>(workspace.data);
    radix_sort({.keys = keys, .rows = integers(sites.order)},
               {.keys = spare, .rows = reinterpret_cast<std::int32_t*>(spare + rows)}, rows,
               cells_of(sites) - 1);
  }
  for (std::int64_t i = 1; i < rows; ++i) report.duplicates += keys[i] == keys[i - 1] ? 1 : 0;
  if (report.duplicates > 0) {
    report.first_duplicate_from_end =
        static_cast<std::int32_t>(keys + rows - std::adjacent_find(keys, keys + rows));
  }
  return report;
}

// Returns where the report will be, on the device.
MapReport* queue_index(const Target& target, const SparseIndex& arguments,
                       const Buffer& workspace) {
  WorkspaceScratch scratch(workspace.data);
  const IndexSpace space(scratch, arguments.sites.keys.count);
  PUMICE_DEVICE_KERNEL(target.backend, index_sites)
  (arguments, cells_of(arguments.sites), space, target.stream);
  return space.report;
}

// Reads more from a device only to name what it refuses.
SparseIndexReport accept(const Target& target, const SparseIndex& arguments,
                         const MapReport& report) {
  const auto& [indices, allow_duplicates, sites] = arguments;
  const std::int64_t rows = sites.keys.count;
  if (report.first_outside_from_end != 0) {
    const std::int64_t row = rows - report.first_outside_from_end;
    refuse_if_outside(read_cell(target, indices, row), row, sites);
  }
  if (report.duplicates > 0 && !allow_duplicates) {
    const std::int32_t* pair = integers(sites.order) + (rows - report.first_duplicate_from_end);
    const std::int32_t first = target.read(pair);
    const Cell cell = read_cell(target, indices, first);
    throw ArgumentError(index_op, "indices", "distinct, or `duplicates` to say how they merge",
                        "rows " + std::to_string(first) + " and " +
                            std::to_string(target.read(pair + 1)) + " both at " +
                            to_string(std::span(cell).first(1 + sites.dimensions)) +
                            " (repeated rows: " + std::to_string(report.duplicates) + ")");
  }
  return {.sorted = report.unsorted == 0, .duplicates = report.duplicates};
}

Target checked_target(const SparseIndex& arguments, const Buffer& workspace, Stream stream) {
  check_workspace(index_op, workspace, workspace_bytes(arguments), arguments.indices.device);
  return {index_op, arguments.indices.device, stream};
}

}  // namespace

std::int64_t workspace_bytes(const SparseIndex& arguments) {
  const auto& [indices, allow_duplicates, sites] = arguments;
  const Backend backend = backend_for(indices.device);
  const std::int64_t rows = sites.keys.count;
  check_indices(indices, sites);
  check_buffer(index_op, "order", sites.order, DType::int32, rows, indices.device);
  if (runs_cuda_kernels(backend)) return bytes_for<IndexSpace>(rows);
  return rows * (size_of(DType::int64) + size_of(DType::int32));
}

SparseIndexReport sparse_index(const SparseIndex& arguments, const Buffer& workspace,
                               Stream stream) {
  const Target target = checked_target(arguments, workspace, stream);
  return accept(target, arguments,
                target.is_device() ? target.read(queue_index(target, arguments, workspace))
                                   : index_on_cpu(arguments, workspace));
}

std::pair<SparseIndexReport, std::int64_t> sparse_index_and_spread(const SparseIndex& index,
                                                                   const Buffer& index_workspace,
                                                                   const SparseSpread& spread,
                                                                   const Buffer& spread_workspace,
                                                                   Stream stream) {
  const Target target = checked_target(index, index_workspace, stream);
  if (!target.is_device()) {
    return {sparse_index(index, index_workspace, stream),
            sparse_spread(spread, spread_workspace, stream)};
  }
  const MapReport report = spread_on_device(target, spread, spread_workspace,
                                            queue_index(target, index, index_workspace));
  return {accept(target, index, report), report.cells_reached};
}

void assert_same_indices(const TensorView& indices, const SparseSites& sites, Stream stream) {
  const Target target(index_op, indices.device, stream);
  if (!target.is_device()) throw ArgumentError(index_op, "indices", "on a device", "the CPU");
  check_indices(indices, sites);
  PUMICE_DEVICE_KERNEL(target.backend, compare_sites)(indices, sites, stream);
}

void sparse_decode(const SparseSites& sites, Stream stream) {
  constexpr std::string_view op = "sparse_decode";
  const Target target(op, sites.keys.device, stream);
  const std::int64_t rows = check_sites(op, sites, sites.keys.device);
  if (sites.order.present()) throw ArgumentError(op, "order", "absent", "a buffer");
  if (target.is_device()) {
    PUMICE_DEVICE_KERNEL(target.backend, decode_sites)(sites, stream);
    return;
  }
  parallel_ranges(rows, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) decode_row(sites, row);
  });
}

}  // namespace pumice
