// Neighbour tables on CUDA: from a hash table of the fine cells, reversed, and sorted by mask.
// Adjacent threads take adjacent columns. An entry of an order that is no row is never followed.
#include "sparse/maps/cell_table_cuda.h"
#include "sparse/maps/coordinates.h"
#include "sparse/maps/mask_key.h"
#include "sparse/threads_cuda.h"

namespace pumice::PUMICE_TARGET {
namespace {

// Of the rows in one cell, only the first has neighbours or is one.
PUMICE_DEVICE_INLINE bool is_repeated(const SparseSites& sites, std::int64_t place) {
  return place > 0 && keys_of(sites)[place] == keys_of(sites)[place - 1];
}

__global__ void insert_rows(__grid_constant__ GridConstant<SparseSites> sites, CellRows rows) {
  const std::int64_t place = thread_number();
  if (place >= sites.keys.count || is_repeated(sites, place)) return;
  *rows.insert(keys_of(sites)[place]).row = row_at(sites.order, place);
}

struct Link {
  SparseSites coarse;
  SparseAxes fine_shape;
  SparseWindow window;
  CellRows fine_rows;
  std::int32_t* table;
  unsigned lines;           // of taps that differ only along the last axis
  std::int64_t centre_tap;  // of a submanifold table, or else -1
};

PUMICE_DEVICE_INLINE std::int64_t fine_coordinate(const Link& link, const std::int32_t* cell,
                                                  int axis, std::int64_t tap) {
  const SparseWindow& window = link.window;
  return (cell[1 + axis] * window.stride[axis]) - window.padding[axis] +
         (tap * window.dilation[axis]);
}

// The key of the fine cell on a line of taps whose last coordinate is zero, or -1 outside the grid.
PUMICE_DEVICE_INLINE std::int64_t key_of_line(const Link& link, const std::int32_t* cell,
                                              unsigned line) {
  const int last = link.coarse.dimensions - 1;
  std::int64_t key = cell[0];
  unsigned lines_a_tap = link.lines;
  for (int d = 0; d < last; ++d) {
    lines_a_tap /= static_cast<unsigned>(link.window.kernel[d]);
    const std::int64_t at = fine_coordinate(link, cell, d, line / lines_a_tap);
    if (!is_below(at, link.fine_shape[d])) return -1;
    key = (key * link.fine_shape[d]) + at;
    line %= lines_a_tap;
  }
  return key * link.fine_shape[last];
}

__global__ void find_neighbours(__grid_constant__ GridConstant<Link> link) {
  const std::int64_t column = thread_number();
  const std::int64_t columns = link.coarse.keys.count;
  if (column >= columns) return;
  const std::int32_t row = row_at(link.coarse.order, column);
  const bool searches = is_below(row, columns) && !is_repeated(link.coarse, column);
  const std::int32_t* const cell = cell_of(link.coarse, searches ? row : 0);
  const int last = link.coarse.dimensions - 1;
  for (unsigned line = blockIdx.y; line < link.lines; line += gridDim.y) {
    const std::int64_t key = searches ? key_of_line(link, cell, line) : -1;
    for (std::int64_t step = 0; step < link.window.kernel[last]; ++step) {
      const std::int64_t tap = (line * link.window.kernel[last]) + step;
      const std::int64_t at = fine_coordinate(link, cell, last, step);
      std::int32_t neighbour = -1;
      if (tap == link.centre_tap) {
        neighbour = row;
      } else if (key >= 0 && is_below(at, link.fine_shape[last])) {
        neighbour = link.fine_rows.find(key + at);
      }
      link.table[(tap * columns) + column] = neighbour;
    }
  }
}

__global__ void reverse_pairs(SparseTable table, std::int64_t columns, std::int32_t* reverse,
                              std::int64_t rows) {
  const std::int64_t column = thread_number();
  if (column >= columns) return;
  for (std::int64_t tap = blockIdx.y; tap < table.taps; tap += gridDim.y) {
    const std::int32_t row = integers(table.neighbours)[(tap * columns) + column];
    if (is_below(row, rows)) reverse[(tap * rows) + row] = row_at(table.order, column);
  }
}

static_assert(most_mask_bits == warp_size, "a lane stands for each bit");

__global__ void mask_columns(SparseTable table, std::int64_t columns, std::int64_t* masks,
                             std::int32_t* columns_with_bit) {
  const std::int64_t column = thread_number();
  if (column - lane_index() >= columns) return;
  const auto taps = static_cast<int>(table.taps);
  std::uint32_t mask = 0;
  for (int tap = 0; column < columns && tap < taps; ++tap) {
    const bool present = integers(table.neighbours)[(tap * columns) + column] >= 0;
    mask |= (present ? 1U : 0U) << mask_bit_of(tap, taps);
  }
  if (column < columns) masks[column] = mask;
  int count = 0;
  for (int bit = 0; bit < mask_bits(taps); ++bit) {
    const int lanes = popcount(warp_ballot(((mask >> bit) & 1U) != 0));
    if (bit == lane_index()) count = lanes;
  }
  if (count > 0) atomic_add(columns_with_bit + lane_index(), count);
}

// The rarest taps become the highest bits, so that the few columns which have them share tiles.
__global__ void key_masks(KeyedRows keyed, std::int64_t columns, int bits,
                          const std::int32_t* columns_with_bit) {
  int* const new_bit = shared_memory<int>();
  if (const int own = static_cast<int>(threadIdx.x); own < bits) {
    int commoner = 0;
    for (int bit = 0; bit < bits; ++bit) {
      const std::int32_t more = columns_with_bit[bit] - columns_with_bit[own];
      commoner += more > 0 || (more == 0 && bit < own) ? 1 : 0;
    }
    new_bit[own] = commoner;
  }
  block_barrier();
  const std::int64_t column = thread_number();
  if (column >= columns) return;
  const auto old_mask = static_cast<std::uint32_t>(keyed.keys[column]);
  std::uint32_t mask = 0;
  for (int bit = 0; bit < bits; ++bit) mask |= ((old_mask >> bit) & 1U) << new_bit[bit];
  keyed.keys[column] = gray_rank(mask);
  keyed.rows[column] = static_cast<std::int32_t>(column);
}

// The sorted order holds old columns on entry, and rows at the end.
__global__ void move_columns(SparseMaskSort tables, std::int64_t columns) {
  const std::int64_t column = thread_number();
  if (column >= columns) return;
  const std::int32_t old_column = integers(tables.sorted.order)[column];
  const std::int32_t* __restrict__ from = integers(tables.table.neighbours) + old_column;
  std::int32_t* __restrict__ to = integers(tables.sorted.neighbours) + column;
  for (std::int64_t tap = 0; tap < tables.table.taps; ++tap) {
    to[tap * columns] = from[tap * columns];
  }
  integers(tables.sorted.order)[column] = row_at(tables.table.order, old_column);
}

}  // namespace

void link_sites(const SparseSites& coarse, const SparseSites& fine, const SparseWindow& window,
                bool submanifold, const SparseTable& table, Scratch& scratch, Stream stream) {
  if (coarse.keys.count == 0) return;
  const Link link{.coarse = coarse,
                  .fine_shape = fine.shape,
                  .window = window,
                  // Most searches miss, and those are short only in a table that is mostly free.
                  .fine_rows = CellRows(scratch, 2 * fine.keys.count, stream),
                  .table = integers(table.neighbours),
                  .lines = static_cast<unsigned>(table.taps / window.kernel[fine.dimensions - 1]),
                  .centre_tap = submanifold ? table.taps / 2 : -1};
  launch("insert_rows", insert_rows, one_thread_each(fine.keys.count), stream, fine,
         link.fine_rows);
  launch("find_neighbours", find_neighbours, one_thread_each(coarse.keys.count, link.lines), stream,
         link);
}

void reverse_table(const SparseTable& table, const Buffer& reverse, Stream stream) {
  const std::int64_t columns = table.neighbours.count / table.taps;
  fill_bytes_async(reverse.data, 0xFF, reverse.count * size_of(DType::int32), stream);
  launch("reverse_pairs", reverse_pairs, one_thread_each(columns, table.taps), stream, table,
         columns, integers(reverse), reverse.count / table.taps);
}

void sort_table(const SparseMaskSort& tables, const MaskSortSpace& space, Stream stream) {
  const std::int64_t columns = tables.sorted.order.count;
  const int bits = mask_bits(tables.table.taps);
  const KeyedRows keyed{.keys = space.keys, .rows = integers(tables.sorted.order)};
  constexpr std::int64_t word_a_bit = std::int64_t{most_mask_bits} * size_of(DType::int32);
  LaunchShape shape = one_thread_each(columns);
  fill_zero_async(space.columns_with_bit, word_a_bit, stream);
  launch("mask_columns", mask_columns, shape, stream, tables.table, columns, keyed.keys,
         space.columns_with_bit);
  shape.shared_bytes = word_a_bit;
  launch("key_masks", key_masks, shape, stream, keyed, columns, bits, space.columns_with_bit);
  sort_keys(keyed, space.sort, columns, (std::int64_t{1} << bits) - 1, stream);
  launch("move_columns", move_columns, one_thread_each(columns), stream, tables, columns);
}

}  // namespace pumice::PUMICE_TARGET
