// The cells that a strided or transposed layer reaches: each row lists its own, and a sort removes
// the repeats. On CUDA a hash table removes them, and only the rest are sorted.
#include "sparse/maps/spread.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "core/checks.h"
#include "pumice/sparse.h"
#include "sparse/maps/checks.h"
#include "sparse/maps/coordinates.h"
#include "sparse/maps/radix_sort.h"
#include "sparse/ranges.h"

namespace pumice {
namespace {

constexpr std::string_view op = "sparse_spread";

// Along one axis, the cells that a coordinate reaches are evenly spaced.
struct Reach {
  std::int64_t first = 0;
  std::int64_t step = 0;
  std::int64_t count = 0;
};

Reach reach_of(const SparseSpread& spread, int axis, std::int64_t from) {
  const std::int64_t stride = spread.window.stride[axis];
  const std::int64_t padding = spread.window.padding[axis];
  const std::int64_t dilation = spread.window.dilation[axis];
  Reach reach;
  for (std::int64_t tap = 0; tap < spread.window.kernel[axis]; ++tap) {
    std::int64_t to = (from * stride) - padding + (tap * dilation);
    if (!spread.transposed) {
      const std::int64_t scaled = from + padding - (tap * dilation);
      to = scaled % stride == 0 ? scaled / stride : -1;
    }
    if (to < 0 || to >= spread.output_shape[axis]) continue;
    if (reach.count == 0) reach.first = to;
    if (reach.count == 1) reach.step = to - reach.first;
    ++reach.count;
  }
  return reach;
}

// Returns how many cells the row reaches, and lists their keys.
std::int64_t list_cells(const SparseSpread& spread, std::int64_t row, std::int64_t* keys) {
  const int dimensions = spread.input.dimensions;
  const std::int32_t* cell = cell_of(spread.input, row);
  std::int64_t count = 1;
  keys[0] = cell[0];
  for (int d = 0; d < dimensions; ++d) {
    const auto [first, step, along] = reach_of(spread, d, cell[1 + d]);
    // Backwards, so that no key is overwritten before it is read.
    for (std::int64_t i = count - 1; i >= 0; --i) {
      const std::int64_t base = (keys[i] * spread.output_shape[d]) + first;
      for (std::int64_t j = 0; j < along; ++j) keys[(i * along) + j] = base + (j * step);
    }
    count *= along;
  }
  return count;
}

Candidates candidates_of(const SparseSpread& spread) {
  const auto& [kernel, stride, padding, dilation] = spread.window;
  Candidates candidates{.total = 1};
  for (int d = 0; d < spread.input.dimensions; ++d) {
    candidates.period[d] = spread.transposed ? 1 : stride[d] / std::gcd(stride[d], dilation[d]);
    candidates.count[d] = ceil_div(kernel[d], candidates.period[d]);
    candidates.total *= candidates.count[d];
  }
  return candidates;
}

std::int64_t output_cells(const SparseSpread& spread) {
  return check_grid(op, spread.input.dimensions, spread.input.batch_size, spread.output_shape);
}

std::int64_t most_cells_reached(const SparseSpread& spread) {
  return smaller(spread.input.keys.count * candidates_of(spread).total, output_cells(spread));
}

}  // namespace

std::int64_t workspace_bytes(const SparseSpread& arguments) {
  const SparseSites& input = arguments.input;
  const Backend backend = backend_for(input.keys.device);
  const std::int64_t rows = check_sites(op, input, input.keys.device);
  check_window(op, arguments.window, input.dimensions);
  const std::int64_t most_cells = most_cells_reached(arguments);
  if (runs_cuda_kernels(backend)) return bytes_for<SpreadSpace>(most_cells);
  return 2 * rows * candidates_of(arguments).total * size_of(DType::int64);
}

MapReport spread_on_device(const Target& target, const SparseSpread& spread,
                           const Buffer& workspace, MapReport* pending) {
  check_workspace(op, workspace, workspace_bytes(spread), target.stream.device);
  WorkspaceScratch scratch(workspace.data);
  const SpreadSpace space(scratch, most_cells_reached(spread));
  if (pending == nullptr) {
    pending = space.report;
    PUMICE_DEVICE_KERNEL(target.backend, fill_zero_async)(pending, sizeof *pending, target.stream);
  }
  PUMICE_DEVICE_KERNEL(target.backend, collect_cells)
  (spread, candidates_of(spread), space, &pending->cells_reached, target.stream);
  const MapReport report = target.read(pending);
  check_row_count(op, report.cells_reached, "the output");
  WorkspaceScratch former_slots(space.slots);
  PUMICE_DEVICE_KERNEL(target.backend, sort_keys)
  ({.keys = space.keys}, SortSpace(former_slots, report.cells_reached, false), report.cells_reached,
   output_cells(spread) - 1, target.stream);
  return report;
}

std::int64_t sparse_spread(const SparseSpread& arguments, const Buffer& workspace, Stream stream) {
  const SparseSites& input = arguments.input;
  if (const Target target(op, input.keys.device, stream); target.is_device()) {
    return spread_on_device(target, arguments, workspace, nullptr).cells_reached;
  }
  check_workspace(op, workspace, workspace_bytes(arguments), input.keys.device);
  const std::int64_t rows = input.keys.count;
  const std::int64_t most = candidates_of(arguments).total;
  auto* keys = static_cast<std::int64_t*>(workspace.data);
  std::int64_t* lists = keys + (rows * most);

  std::vector<std::int64_t> starts(1 + ceil_div(rows, range_length));
  parallel_ranges(rows, [&](std::int64_t begin, std::int64_t end) {
    std::int64_t* list = lists + (begin * most);
    std::int64_t count = 0;
    for (std::int64_t row = begin; row < end; ++row)
      count += list_cells(arguments, row, list + count);
    starts[1 + (begin / range_length)] = count;
  });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  parallel_ranges(rows, [&](std::int64_t begin, std::int64_t /*end*/) {
    const std::int64_t* start = &starts[begin / range_length];
    std::copy_n(lists + (begin * most), start[1] - start[0], keys + start[0]);
  });

  const std::int64_t count = starts.back();
  radix_sort({.keys = keys}, {.keys = lists}, count, output_cells(arguments) - 1);
  return std::unique(keys, keys + count) - keys;
}

}  // namespace pumice
