// Neighbour tables by merging sorted keys. A tap shifts and scales coordinates, which keeps their
// order, so one cursor finds the neighbours of a run of cells in a single sweep. Unlike a hash
// table's probes, that reads memory in order at any size. CUDA has the hash table.
#include <algorithm>

#include "core/buffers.h"
#include "core/checks.h"
#include "pumice/error.h"
#include "pumice/sparse.h"
#include "sparse/calls.h"
#include "sparse/coordinates.h"
#include "sparse/map_checks.h"
#include "sparse/map_kernels.h"
#include "sparse/ranges.h"
#include "sparse/target.h"

namespace pumice {
namespace {

constexpr std::string_view op = "sparse_link";
constexpr std::int64_t tile_length = 512;

// Where the first tap of a coarse cell falls, perhaps outside the grid. `line` is the key that
// this place would have with its last coordinate zero; it wraps around until taps bring it inside.
struct Corner {
  SparseAxes at;
  std::uint64_t line;
  bool repeated;
};

std::uint64_t line_of(const SparseSites& sites, std::int64_t batch, const SparseAxes& at) {
  std::uint64_t key = batch;
  for (int d = 0; d < sites.dimensions; ++d) {
    key = (key * sites.shape[d]) + (d + 1 < sites.dimensions ? at[d] : 0);
  }
  return key;
}

// The tap that lies `distance` cells after the first, or -1. Most layers need no division.
std::int64_t tap_at(std::int64_t distance, std::int64_t dilation) {
  if (dilation == 1) return distance;
  return distance % dilation == 0 ? distance / dilation : -1;
}

struct Linker {
  const SparseSites& coarse;
  const SparseSites& fine;
  const SparseWindow& window;
  std::int64_t taps;
  bool submanifold;
  std::int32_t* table;

  [[nodiscard]] Corner corner_of(std::int64_t position) const {
    const std::int64_t* keys = keys_of(coarse);
    const std::int32_t* cell = cell_of(coarse, row_at(coarse.order, position));
    Corner corner{.repeated = position > 0 && keys[position] == keys[position - 1]};
    for (int d = 0; d < coarse.dimensions; ++d) {
      corner.at[d] = (cell[1 + d] * window.stride[d]) - window.padding[d];
    }
    corner.line = line_of(fine, cell[0], corner.at);
    return corner;
  }

  // Fills the taps from `first_tap` that differ only along the last axis: their keys are close.
  void link_line(std::span<const Corner> corners, std::int64_t first_tap, std::int32_t* to) const {
    const int last = fine.dimensions - 1;
    SparseAxes shift{};
    for (std::int64_t d = last, rest = first_tap; d >= 0; rest /= window.kernel[d--]) {
      shift[d] = rest % window.kernel[d] * window.dilation[d];
    }
    const std::uint64_t line_shift = line_of(fine, 0, shift);
    const SparseAxes shape = fine.shape;
    const std::int64_t dilation = window.dilation[last];
    const std::int64_t extent = (window.kernel[last] - 1) * dilation;
    const std::int64_t columns = coarse.keys.count;
    const auto* keys = static_cast<const std::int64_t*>(fine.keys.data);
    const std::int64_t* end = keys + fine.keys.count;
    const std::int64_t* cursor = nullptr;

    for (std::size_t column = 0; column < corners.size(); ++column) {
      const auto& [at, corner_line, repeated] = corners[column];
      bool inside = !repeated && at[last] < shape[last] && at[last] + extent >= 0;
      for (int d = 0; d < last; ++d) inside &= at[d] + shift[d] >= 0 && at[d] + shift[d] < shape[d];
      if (!inside) continue;
      const auto line = static_cast<std::int64_t>(corner_line + line_shift);
      const std::int64_t lowest = line + std::max<std::int64_t>(at[last], 0);
      const std::int64_t highest = line + std::min(at[last] + extent, shape[last] - 1);
      if (cursor == nullptr) cursor = std::lower_bound(keys, end, lowest);
      while (cursor != end && *cursor < lowest) ++cursor;
      for (const std::int64_t* key = cursor; key != end && *key <= highest; ++key) {
        const std::int64_t tap = tap_at(*key - line - at[last], dilation);
        if (tap < 0 || (key != cursor && key[0] == key[-1])) continue;
        to[(tap * columns) + column] = row_at(fine.order, key - keys);
      }
    }
  }

  void link_tile(std::int64_t begin, std::int64_t end) const {
    const std::int64_t columns = coarse.keys.count;
    Corner corners[tile_length];
    for (std::int64_t column = begin; column < end; ++column) {
      corners[column - begin] = corner_of(column);
    }
    for (std::int64_t tap = 0; tap < taps; ++tap) {
      std::fill_n(table + (tap * columns) + begin, end - begin, -1);
    }
    for (std::int64_t tap = 0; tap < taps; tap += window.kernel[fine.dimensions - 1]) {
      link_line(std::span(corners).first(end - begin), tap, table + (tap * columns) + begin);
    }
    for (std::int64_t column = begin; submanifold && column < end; ++column) {
      table[(taps / 2 * columns) + column] = row_at(coarse.order, column);
    }
  }
};

void check_submanifold(const SparseSites& coarse, const SparseSites& fine,
                       const SparseWindow& window) {
  if (coarse.keys.data != fine.keys.data || coarse.keys.count != fine.keys.count) {
    throw ArgumentError(op, "both sides of a submanifold table", "the same sites", "two sets");
  }
  for (int d = 0; d < fine.dimensions; ++d) {
    if (window.kernel[d] % 2 == 0 || window.stride[d] != 1 ||
        window.padding[d] != window.kernel[d] / 2 * window.dilation[d]) {
      throw ArgumentError(op, "a submanifold window", "odd, centred and of stride 1",
                          "another on axis " + std::to_string(d));
    }
  }
}

}  // namespace

void sparse_link(const SparseSites& coarse, const SparseSites& fine, const SparseWindow& window,
                 bool submanifold, const Buffer& neighbours, const SparseCall& call) {
  const Device device = coarse.keys.device;
  const Target target(op, device, call.stream);
  const std::int64_t columns = check_sites(op, coarse, device);
  check_sites(op, fine, device);
  if (coarse.dimensions != fine.dimensions || coarse.batch_size != fine.batch_size) {
    throw ArgumentError(op, "both sides", "of the same dimensions and batch size", "others");
  }
  const std::int64_t taps = check_window(op, window, fine.dimensions);
  if (submanifold) check_submanifold(coarse, fine, window);
  check_buffer(op, "neighbours", neighbours, DType::int32, taps * columns, device);
  check_order(op, coarse.order);
  if (target.is_device()) {
    PUMICE_DEVICE_KERNEL(target.backend, link_sites)(coarse, fine, window, submanifold,
                                                     {.taps = taps, .neighbours = neighbours},
                                                     call.scratch, call.stream);
    return;
  }

  prepare_output(neighbours);
  const Linker linker{.coarse = coarse,
                      .fine = fine,
                      .window = window,
                      .taps = taps,
                      .submanifold = submanifold,
                      .table = static_cast<std::int32_t*>(neighbours.data)};
  parallel_ranges(
      columns, [&](std::int64_t begin, std::int64_t end) { linker.link_tile(begin, end); },
      tile_length);
}

}  // namespace pumice
