// Neighbour tables by merging sorted keys. A tap shifts and scales coordinates, which keeps their
// order, so one cursor finds the neighbours of a run of cells in a single sweep. Unlike a hash
// table's probes, that reads memory in order at any size. CUDA has the hash table.
#include <algorithm>

#include "core/buffers.h"
#include "core/checks.h"
#include "pumice/error.h"
#include "pumice/sparse.h"
#include "sparse/calls.h"
#include "sparse/maps/checks.h"
#include "sparse/maps/coordinates.h"
#include "sparse/maps/kernels.h"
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
  // The part of the last axis that the window covers. It is empty for a repeated cell.
  std::int64_t low;
  std::int64_t high;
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
    Corner corner{};
    for (int d = 0; d < coarse.dimensions; ++d) {
      corner.at[d] = (cell[1 + d] * window.stride[d]) - window.padding[d];
    }
    corner.line = line_of(fine, cell[0], corner.at);
    const int last = fine.dimensions - 1;
    const std::int64_t extent = (window.kernel[last] - 1) * window.dilation[last];
    const bool repeated = position > 0 && keys[position] == keys[position - 1];
    corner.low = std::max<std::int64_t>(corner.at[last], 0);
    corner.high = repeated ? -1 : std::min(corner.at[last] + extent, fine.shape[last] - 1);
    return corner;
  }

  // Fills the taps from `first_tap` that differ only along the last axis: their keys are close.
  // With `mirror`, each pair is also entered from its other end.
  template <bool mirror>
  void link_line(std::span<const Corner> corners, std::int64_t first_column,
                 std::int64_t first_tap) const {
    const int last = fine.dimensions - 1;
    SparseAxes shift{};
    for (std::int64_t d = last, rest = first_tap; d >= 0; rest /= window.kernel[d--]) {
      shift[d] = rest % window.kernel[d] * window.dilation[d];
    }
    const std::uint64_t line_shift = line_of(fine, 0, shift);
    const SparseAxes shape = fine.shape;
    const Buffer order = fine.order;
    const std::int64_t dilation = window.dilation[last];
    const std::int64_t columns = coarse.keys.count;
    std::int32_t* const ahead = table + (first_tap * columns);
    std::int32_t* const back = table + ((taps - 1 - first_tap) * columns);
    const std::int64_t* keys = keys_of(fine);
    const std::int64_t* end = keys + fine.keys.count;
    const std::int64_t* cursor = nullptr;

    std::int64_t column = first_column - 1;
    for (const auto& [at, corner_line, low, high] : corners) {
      ++column;
      bool inside = low <= high;
      for (int d = 0; d < last; ++d) inside &= at[d] + shift[d] >= 0 && at[d] + shift[d] < shape[d];
      if (!inside) continue;
      const auto line = static_cast<std::int64_t>(corner_line + line_shift);
      if (cursor == nullptr) cursor = std::lower_bound(keys, end, line + low);
      while (cursor != end && *cursor < line + low) ++cursor;
      for (const std::int64_t* key = cursor; key != end && *key <= line + high; ++key) {
        const std::int64_t tap = tap_at(*key - line - at[last], dilation);
        if (tap < 0 || (key != cursor && key[0] == key[-1])) continue;
        ahead[(tap * columns) + column] = row_at(order, key - keys);
        if constexpr (mirror) back[(key - keys) - (tap * columns)] = row_at(order, column);
      }
    }
  }

  // A submanifold table is its own mirror image, so the lines after the middle one are not sought.
  [[nodiscard]] std::int64_t mirrored_taps() const {
    return submanifold ? (taps - window.kernel[fine.dimensions - 1]) / 2 : 0;
  }

  void clear(std::int64_t first_tap, std::int64_t end_tap, std::int64_t begin,
             std::int64_t end) const {
    for (std::int64_t tap = first_tap; tap < end_tap; ++tap) {
      std::fill_n(table + (tap * coarse.keys.count) + begin, end - begin, -1);
    }
  }

  void link_tile(std::int64_t begin, std::int64_t end) const {
    Corner corners[tile_length];
    for (std::int64_t column = begin; column < end; ++column) {
      corners[column - begin] = corner_of(column);
    }
    const std::span used = std::span(corners).first(end - begin);
    const std::int64_t sought = taps - mirrored_taps();
    clear(0, sought, begin, end);
    for (std::int64_t tap = 0; tap < sought; tap += window.kernel[fine.dimensions - 1]) {
      if (tap < mirrored_taps()) {
        link_line<true>(used, begin, tap);
      } else {
        link_line<false>(used, begin, tap);
      }
    }
    for (std::int64_t column = begin; submanifold && column < end; ++column) {
      table[(taps / 2 * coarse.keys.count) + column] = row_at(coarse.order, column);
    }
  }

  void run() const {
    // Mirrored entries land in other tiles' columns. Each has one writer, but must be cleared
    // first.
    if (mirrored_taps() > 0) {
      parallel_ranges(coarse.keys.count, [&](std::int64_t begin, std::int64_t end) {
        clear(taps - mirrored_taps(), taps, begin, end);
      });
    }
    parallel_ranges(
        coarse.keys.count, [&](std::int64_t begin, std::int64_t end) { link_tile(begin, end); },
        tile_length);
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
  linker.run();
}

}  // namespace pumice
