// The cells that a strided or transposed layer reaches: each row lists its own, and a sort removes
// the repeats. On CUDA a hash table removes them, and only the rest are sorted.
#include "sparse/maps/spread.h"

#include <algorithm>
#include <numeric>
#include <utility>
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

// The coordinates that one of the input reaches along an axis.
class AxisReach {
 public:
  AxisReach(const SparseSpread& spread, int axis)
      : transposed_(spread.transposed),
        stride_(static_cast<std::uint32_t>(spread.window.stride[axis])),
        padding_(static_cast<std::uint32_t>(spread.window.padding[axis])),
        size_(spread.output_shape[axis]) {
    for (std::int64_t tap = 0; tap < spread.window.kernel[axis]; ++tap) {
      const std::int64_t shift = tap * spread.window.dilation[axis];
      taps_.push_back(transposed_ ? Tap{shift - padding_, 0}
                                  : Tap{-(shift / stride_), shift % stride_});
    }
  }

  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] std::int64_t taps() const { return std::ssize(taps_); }

  // Adds `base` to each, and returns the list's end. It may write as many as there are taps: a
  // branch on whether one reaches a cell would be mispredicted half the time.
  std::int64_t* list(std::int32_t from, std::int64_t base, std::int64_t* to) const {
    const std::uint32_t padded = static_cast<std::uint32_t>(from) + padding_;
    const std::int64_t start = transposed_ ? std::int64_t{from} * stride_ : padded / stride_;
    const std::int64_t phase = transposed_ ? 0 : padded % stride_;
    const auto size = static_cast<std::uint64_t>(size_);
    for (const Tap tap : taps_) {
      const auto at = static_cast<std::uint64_t>(start + tap.step);
      *to = static_cast<std::int64_t>(base + at);
      to += static_cast<int>(tap.phase == phase) & static_cast<int>(at < size);
    }
    return to;
  }

 private:
  struct Tap {
    std::int64_t step;
    std::int64_t phase;
  };

  bool transposed_;
  std::uint32_t stride_;
  std::uint32_t padding_;
  std::int64_t size_;
  std::vector<Tap> taps_;
};

// Lists the keys that some rows reach. It takes them in the order of their own keys, in which rows
// on one line of the grid come together, and most repeats come soon enough to be left out.
class CellLister {
 public:
  CellLister(const SparseSites& input, std::span<const AxisReach> axes)
      : input_(input), axes_(axes) {
    std::int64_t lines = 1;
    for (const AxisReach& axis : axes.first(axes.size() - 1)) lines *= axis.taps();
    lines_.resize(lines);
    earlier_lines_.resize(lines);
    along_.resize(longest_run * axes.back().taps());
  }

  // Returns the number of keys.
  std::int64_t list(std::int64_t begin, std::int64_t end, std::int64_t* keys) {
    const std::int64_t* input_keys = keys_of(input_);
    const int last = input_.dimensions - 1;
    std::int64_t count = 0;
    for (std::int64_t place = begin; place < end;) {
      const std::int32_t* cell = cell_of(input_, row_at(input_.order, place));
      const std::int64_t line_start = input_keys[place] - cell[1 + last];
      const std::int64_t stop = std::min(end, place + longest_run);
      std::int64_t* along_end = along_.data();
      do {
        along_end = axes_[last].list(static_cast<std::int32_t>(input_keys[place] - line_start), 0,
                                     along_end);
        ++place;
      } while (place < stop && input_keys[place] - line_start < input_.shape[last]);
      for (const std::int64_t line : lines_from(cell)) {
        const std::int64_t base = line * axes_[last].size();
        for (const std::int64_t at : std::span(along_.data(), along_end)) {
          const std::int64_t key = base + at;
          keys[count] = key;
          count += std::exchange(recent_[slot_of(key)], key) != key ? 1 : 0;
        }
      }
    }
    return count;
  }

 private:
  static constexpr std::int64_t longest_run = 64;
  static constexpr int slot_bits = 12;

  static std::uint64_t slot_of(std::int64_t key) {
    return (static_cast<std::uint64_t>(key) * 0x9E3779B97F4A7C15U) >> (64 - slot_bits);
  }

  // The output's lines along the last axis that a cell reaches.
  std::span<const std::int64_t> lines_from(const std::int32_t* cell) {
    lines_[0] = cell[0];
    std::int64_t count = 1;
    for (int d = 0; d + 1 < input_.dimensions; ++d) {
      lines_.swap(earlier_lines_);
      std::int64_t* end = lines_.data();
      for (std::int64_t i = 0; i < count; ++i) {
        end = axes_[d].list(cell[1 + d], earlier_lines_[i] * axes_[d].size(), end);
      }
      count = end - lines_.data();
    }
    return std::span(lines_).first(count);
  }

  SparseSites input_;
  std::span<const AxisReach> axes_;
  std::vector<std::int64_t> lines_;
  std::vector<std::int64_t> earlier_lines_;
  std::vector<std::int64_t> along_;
  std::vector<std::int64_t> recent_ = std::vector<std::int64_t>(1 << slot_bits, -1);
};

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
  check_order(op, input.order);
  const std::int64_t rows = input.keys.count;
  const std::int64_t most = candidates_of(arguments).total;
  auto* keys = static_cast<std::int64_t*>(workspace.data);
  std::int64_t* lists = keys + (rows * most);

  std::vector<AxisReach> axes;
  axes.reserve(input.dimensions);
  for (int d = 0; d < input.dimensions; ++d) axes.emplace_back(arguments, d);

  std::vector<std::int64_t> starts(1 + ceil_div(rows, range_length));
  parallel_ranges(rows, [&](std::int64_t begin, std::int64_t end) {
    starts[1 + (begin / range_length)] =
        CellLister(input, axes).list(begin, end, lists + (begin * most));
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
