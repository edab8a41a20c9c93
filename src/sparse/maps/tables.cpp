// Tables made from tables: the reverse, and the order of the implicit GEMM.
#include <algorithm>

#include "core/buffers.h"
#include "core/checks.h"
#include "pumice/error.h"
#include "pumice/sparse.h"
#include "sparse/maps/checks.h"
#include "sparse/maps/kernels.h"
#include "sparse/maps/mask_key.h"
#include "sparse/maps/radix_sort.h"
#include "sparse/maps/table_jobs.h"
#include "sparse/ranges.h"
#include "sparse/target.h"

namespace pumice {
namespace {

constexpr std::string_view sort_op = "sparse_sort_by_mask";
// On the CPU, columns stay within their segment, so that the rows which it reads stay in the cache.
constexpr std::int64_t segment_length = 16384;

}  // namespace

void sparse_reverse(const SparseTable& table, const Buffer& neighbours, Stream stream) {
  constexpr std::string_view op = "sparse_reverse";
  const Device device = table.neighbours.device;
  const Target target(op, device, stream);
  check_table(op, table, device);
  const std::int64_t rows = check_table(op, {.taps = table.taps, .neighbours = neighbours}, device);
  if (target.is_device()) {
    PUMICE_DEVICE_KERNEL(target.backend, reverse_table)(table, neighbours, stream);
    return;
  }
  prepare_output(neighbours);
  parallel_tasks(table.taps, [&](std::int64_t line) {
    PUMICE_CPU_KERNEL(target.backend, reverse_line)(
        table, line, static_cast<std::int32_t*>(neighbours.data) + (line * rows), rows);
  });
}

std::int64_t workspace_bytes(const SparseMaskSort& arguments) {
  const auto& [table, sorted] = arguments;
  const Device device = table.neighbours.device;
  const std::int64_t columns = check_table(sort_op, table, device);
  if (sorted.taps != table.taps) {
    throw ArgumentError(sort_op, "sorted", "of " + std::to_string(table.taps) + " taps",
                        std::to_string(sorted.taps));
  }
  check_buffer(sort_op, "sorted", sorted.neighbours, DType::int32, table.taps * columns, device);
  check_buffer(sort_op, "its order", sorted.order, DType::int32, columns, device);
  if (runs_cuda_kernels(backend_for(device))) return bytes_for<MaskSortSpace>(columns);
  return columns * ((2 * size_of(DType::int64)) + size_of(DType::int32));
}

void sparse_sort_by_mask(const SparseMaskSort& arguments, const Buffer& workspace, Stream stream) {
  const SparseTable& table = arguments.table;
  check_workspace(sort_op, workspace, workspace_bytes(arguments), table.neighbours.device);
  const std::int64_t columns = arguments.sorted.order.count;
  if (const Target target(sort_op, table.neighbours.device, stream); target.is_device()) {
    WorkspaceScratch scratch(workspace.data);
    PUMICE_DEVICE_KERNEL(target.backend, sort_table)(arguments, {scratch, columns}, stream);
    return;
  }
  const int bits = mask_bits(table.taps);
  const auto* from = static_cast<const std::int32_t*>(table.neighbours.data);
  const auto* old_order = static_cast<const std::int32_t*>(table.order.data);
  auto* to = static_cast<std::int32_t*>(arguments.sorted.neighbours.data);
  auto* order = static_cast<std::int32_t*>(arguments.sorted.order.data);
  auto* keys = static_cast<std::int64_t*>(workspace.data);

  parallel_ranges(columns, [&](std::int64_t begin, std::int64_t end) {
    std::fill(keys + begin, keys + end, 0);
    for (std::int64_t tap = 0; tap < table.taps; ++tap) {
      const int bit = mask_bit_of(static_cast<int>(tap), static_cast<int>(table.taps));
      const std::int32_t* rows = from + (tap * columns);
      for (std::int64_t i = begin; i < end; ++i) keys[i] |= std::int64_t{rows[i] >= 0} << bit;
    }
    for (std::int64_t i = begin; i < end; ++i) {
      keys[i] = (i / segment_length << bits) | gray_rank(keys[i]);
      order[i] = static_cast<std::int32_t>(i);
    }
  });
  radix_sort(
      {.keys = keys, .rows = order},
      {.keys = keys + columns, .rows = reinterpret_cast<std::int32_t*>(keys + (2 * columns))},
      columns, (ceil_div(columns, segment_length) << bits) - 1);

  prepare_output(arguments.sorted.neighbours);
  parallel_ranges(columns, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t first = 0; first < table.neighbours.count; first += columns) {
      for (std::int64_t i = begin; i < end; ++i) to[first + i] = from[first + order[i]];
    }
    for (std::int64_t i = begin; old_order != nullptr && i < end; ++i)
      order[i] = old_order[order[i]];
  });
}

}  // namespace pumice
