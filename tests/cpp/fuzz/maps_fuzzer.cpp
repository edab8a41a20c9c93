// Builds maps from any grid, window and coordinates. Each call must either refuse its arguments or
// agree with the definition, worked out pair by pair in 128 bits.
#include <algorithm>
#include <set>
#include <vector>

#include "fuzz/fuzzing.h"
#include "optim/tensors.h"
#include "pumice/error.h"
#include "pumice/sparse.h"

namespace pumice::test {
namespace {

using Wide = __int128_t;
using Cell = std::vector<Wide>;  // batch first
using Int32s = std::vector<std::int32_t>;

constexpr std::int64_t most_rows = 24;
constexpr std::int64_t most_taps = 36;

struct Sites {
  SparseSites grid;
  Int32s indices;
  std::vector<std::int64_t> keys;
  Int32s order;

  [[nodiscard]] int rows() const { return static_cast<int>(keys.size()); }
  [[nodiscard]] int row_of(int column) const { return order.empty() ? column : order[column]; }
  [[nodiscard]] Cell cell(int row) const {
    const auto first = indices.begin() + (std::ptrdiff_t{row} * (1 + grid.dimensions));
    return {first, first + 1 + grid.dimensions};
  }
  // The first row in that cell, or -1.
  [[nodiscard]] int find(const Cell& wanted) const {
    for (int row = 0; row < rows(); ++row) {
      if (cell(row) == wanted) return row;
    }
    return -1;
  }
  SparseSites view() {
    SparseSites sites = grid;
    sites.indices = buffer_of(indices, DType::int32);
    sites.keys = buffer_of(keys, DType::int64);
    sites.order = buffer_of(order, DType::int32);
    return sites;
  }
};

// The cell that `tap` joins to `from`. It is empty if there is none.
Cell across(Cell from, const SparseWindow& window, std::int64_t tap, bool to_fine) {
  for (int d = static_cast<int>(from.size()) - 2; d >= 0; --d) {
    const Wide shift = (Wide{tap % window.kernel[d]} * window.dilation[d]) - window.padding[d];
    tap /= window.kernel[d];
    Wide& at = from[1 + d];
    if (!to_fine && (at - shift) % window.stride[d] != 0) return {};
    at = to_fine ? (at * window.stride[d]) + shift : (at - shift) / window.stride[d];
  }
  return from;
}

bool holds(const SparseSites& grid, const Cell& cell) {
  for (std::size_t d = 0; d < cell.size(); ++d) {
    if (cell[d] < 0 || cell[d] >= (d == 0 ? grid.batch_size : grid.shape[d - 1])) return false;
  }
  return !cell.empty();
}

Sites indexed(const SparseSites& grid, Input& input) {
  const std::int64_t width = 1 + grid.dimensions;
  std::vector<std::int64_t> given;
  while (!input.empty() && std::ssize(given) < most_rows * width) {
    for (int d = 0; d < width; ++d) given.push_back(input.number(0));
  }
  const std::int64_t rows = std::ssize(given) / width;
  Sites sites{grid, Int32s(given.size()), std::vector<std::int64_t>(rows), Int32s(rows)};
  const SparseIndex arguments{
      .indices = TensorView::contiguous(given.data(), DType::int64, {rows, width}),
      .allow_duplicates = true,
      .sites = sites.view()};
  sparse_index(arguments, Workspace(workspace_bytes(arguments)).buffer());
  require(std::ranges::equal(given, sites.indices), "indices are kept as they came");
  for (int row = 0; row < rows; ++row) require(holds(grid, sites.cell(row)), "rows are in range");
  return sites;
}

Sites spread(Sites& from, const SparseWindow& window, std::int64_t taps, bool transposed,
             const SparseAxes& shape) {
  const SparseSpread arguments{
      .input = from.view(), .window = window, .transposed = transposed, .output_shape = shape};
  Workspace workspace(workspace_bytes(arguments));
  const std::int64_t count = sparse_spread(arguments, workspace.buffer());
  const auto* keys = static_cast<const std::int64_t*>(workspace.buffer().data);
  Sites to{from.grid, Int32s(count * (1 + from.grid.dimensions)), {keys, keys + count}};
  to.grid.shape = shape;
  sparse_decode(to.view());

  std::set<Cell> expected;
  for (int row = 0; row < from.rows(); ++row) {
    for (int tap = 0; tap < taps; ++tap) {
      const Cell cell = across(from.cell(row), window, tap, transposed);
      if (holds(to.grid, cell)) expected.insert(cell);
    }
  }
  require(std::ssize(expected) == count, "each reached cell is counted once");
  int row = 0;
  for (const Cell& cell : expected) require(to.cell(row++) == cell, "outputs are those, sorted");
  return to;
}

void check_links(Sites& coarse, Sites& fine, const SparseWindow& window, std::int64_t taps) {
  Int32s table(taps * coarse.rows());
  sparse_link(coarse.view(), fine.view(), window, false, buffer_of(table, DType::int32));
  Int32s expected_reverse(taps * fine.rows(), -1);
  for (int column = 0; column < coarse.rows(); ++column) {
    const int row = coarse.row_of(column);
    const bool repeats = coarse.find(coarse.cell(row)) != row;
    for (int tap = 0; tap < taps; ++tap) {
      const int partner = repeats ? -1 : fine.find(across(coarse.cell(row), window, tap, true));
      require(table[(tap * coarse.rows()) + column] == partner, "the table has each neighbour");
      if (partner >= 0) expected_reverse[(tap * fine.rows()) + partner] = row;
    }
  }
  Int32s reverse(expected_reverse.size());
  sparse_reverse({taps, buffer_of(table, DType::int32), coarse.view().order},
                 buffer_of(reverse, DType::int32));
  require(reverse == expected_reverse, "the reverse table has the same pairs");
}

// On the nearest window that is odd and centred.
void check_submanifold(Sites& sites, SparseWindow window) {
  std::int64_t taps = 1;
  for (int d = 0; d < sites.grid.dimensions; ++d) {
    window.kernel[d] -= 1 - (window.kernel[d] % 2);
    window.stride[d] = 1;
    window.padding[d] = window.kernel[d] / 2 * window.dilation[d];
    taps *= window.kernel[d];
  }
  Int32s table(taps * sites.rows());
  sparse_link(sites.view(), sites.view(), window, true, buffer_of(table, DType::int32));
  for (int column = 0; column < sites.rows(); ++column) {
    const int row = sites.row_of(column);
    const bool repeats = sites.find(sites.cell(row)) != row;
    for (int tap = 0; tap < taps; ++tap) {
      const int partner = repeats ? -1 : sites.find(across(sites.cell(row), window, tap, true));
      require(table[(tap * sites.rows()) + column] == (tap == taps / 2 ? row : partner),
              "a submanifold table has each neighbour");
    }
  }
}

void build_maps(Input input) try {
  const int choice = input.byte();
  SparseSites grid{.dimensions = 1 + (choice % 4), .batch_size = input.number(1)};
  SparseWindow window;
  SparseAxes output_shape{};
  std::int64_t taps = 1;
  for (int d = 0; d < grid.dimensions; ++d) {
    grid.shape[d] = input.number(4);
    output_shape[d] = input.number(4);
    window.kernel[d] = 1 + (input.byte() % 4);
    window.stride[d] = input.number(1);
    window.padding[d] = input.number(0);
    window.dilation[d] = input.number(1);
    taps *= window.kernel[d];
  }
  if (taps > most_taps) return;
  const bool transposed = choice / 4 % 2 == 1;
  Sites given = indexed(grid, input);
  Sites reached = spread(given, window, taps, transposed, output_shape);
  check_links(transposed ? given : reached, transposed ? reached : given, window, taps);
  check_submanifold(given, window);
} catch (const ArgumentError&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer.
}

}  // namespace
}  // namespace pumice::test

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  pumice::test::build_maps(pumice::test::Input({data, size}));
  return 0;
}
