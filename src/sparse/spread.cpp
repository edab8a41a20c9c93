// The cells that a strided or transposed layer reaches: each row lists its own, and a sort removes
// the repeats.
#include <algorithm>
#include <numeric>
#include <vector>

#include "core/checks.h"
#include "pumice/sparse.h"
#include "sparse/backend.h"
#include "sparse/map_checks.h"
#include "sparse/radix_sort.h"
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
  const auto* cell =
      static_cast<std::int32_t*>(spread.input.indices.data) + (row * (1 + dimensions));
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

std::int64_t most_cells_a_row(const SparseSpread& spread) {
  const auto& [kernel, stride, padding, dilation] = spread.window;
  std::int64_t cells = 1;
  for (int d = 0; d < spread.input.dimensions; ++d) {
    const std::int64_t period = stride[d] / std::gcd(stride[d], dilation[d]);
    cells *= spread.transposed ? kernel[d] : ceil_div(kernel[d], period);
  }
  return cells;
}

}  // namespace

std::int64_t workspace_bytes(const SparseSpread& arguments) {
  const SparseSites& input = arguments.input;
  sparse_backend(op, input.keys.device);
  const std::int64_t rows = check_sites(op, input, input.keys.device);
  check_window(op, arguments.window, input.dimensions);
  check_grid(op, input.dimensions, input.batch_size, arguments.output_shape);
  return 2 * rows * most_cells_a_row(arguments) * size_of(DType::int64);
}

std::int64_t sparse_spread(const SparseSpread& arguments, const Buffer& workspace,
                           Stream /*stream*/) {
  const SparseSites& input = arguments.input;
  check_workspace(op, workspace, workspace_bytes(arguments), input.keys.device);
  const std::int64_t rows = input.keys.count;
  const std::int64_t most = most_cells_a_row(arguments);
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
  radix_sort({.keys = keys}, {.keys = lists}, count,
             check_grid(op, input.dimensions, input.batch_size, arguments.output_shape) - 1);
  return std::unique(keys, keys + count) - keys;
}

}  // namespace pumice
