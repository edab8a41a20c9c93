// The CUDA back end of sites and tables. Arguments are checked, and no function waits.
#pragma once

#include "core/dispatch.h"
#include "core/scratch.h"
#include "pumice/sparse.h"
#include "sparse/maps/mask_key.h"
#include "sparse/maps/radix_sort.h"

namespace pumice {

// What a sort of `count` keys on a device needs beside them.
struct SortSpace {
  static constexpr int digit_bits = 8;
  static constexpr int digits = 1 << digit_bits;
  static constexpr int most_blocks = 256;
  static constexpr int tile_length = 2048;

  KeyedRows spare;
  std::int32_t* counts;  // [blocks, digits]

  SortSpace(Scratch& scratch, std::int64_t count, bool with_rows)
      : spare{.keys = scratch.take<std::int64_t>(count),
              .rows = with_rows ? scratch.take<std::int32_t>(count) : nullptr},
        counts(scratch.take<std::int32_t>(smaller(ceil_div(count, tile_length), most_blocks) *
                                          digits)) {}
};

// All that the host must learn about a new map, so that one read fetches it. It starts as zeros,
// and so the first row of some kind is kept as its distance from the end.
struct MapReport {
  std::int64_t cells_reached;
  std::int32_t first_outside_from_end;
  std::int32_t first_duplicate_from_end;  // among the sorted keys
  std::int32_t duplicates;
  std::int32_t unsorted;
};

struct IndexSpace {
  MapReport* report;
  SortSpace sort;

  IndexSpace(Scratch& scratch, std::int64_t rows)
      : report(scratch.take<MapReport>(1)), sort(scratch, rows, true) {}
};

// The size of a hash table that `cells` fill to two thirds at most.
constexpr std::int64_t slots_for(std::int64_t cells) {
  std::int64_t slots = 2;
  while (slots < cells + (cells / 2) + 1) slots *= 2;
  return slots;
}

struct SpreadSpace {
  std::int64_t* keys;  // first, as sparse_spread promises
  MapReport* report;
  std::int64_t slot_count;
  std::int64_t* slots;  // of the set of cells, and then the sort's

  SpreadSpace(Scratch& scratch, std::int64_t most_cells)
      : keys(scratch.take<std::int64_t>(most_cells)),
        report(scratch.take<MapReport>(1)),
        slot_count(slots_for(most_cells)) {
    const std::int64_t for_sort = bytes_for<SortSpace>(most_cells, false) / size_of(DType::int64);
    slots = scratch.take<std::int64_t>(slot_count > for_sort ? slot_count : for_sort);
  }
};

struct MaskSortSpace {
  std::int64_t* keys;
  std::int32_t* columns_with_bit;
  SortSpace sort;

  MaskSortSpace(Scratch& scratch, std::int64_t columns)
      : keys(scratch.take<std::int64_t>(columns)),
        columns_with_bit(scratch.take<std::int32_t>(most_mask_bits)),
        sort(scratch, columns, true) {}
};

// Along each axis, the taps that can join one row to a cell: `count` of them, `period` apart.
struct Candidates {
  SparseAxes count;
  SparseAxes period;
  std::int64_t total;
};

// clang-format off
PUMICE_DECLARE_KERNEL(
  // As radix_sort.
  void sort_keys(KeyedRows items, const SortSpace& space, std::int64_t count, std::int64_t largest,
                 Stream stream);
  // Replaces each value with the sum of those before it, and writes the sum of all.
  void prefix_sums(std::int32_t* values, std::int64_t count, std::int32_t* total, Scratch& scratch,
                   Stream stream);

  // Clears the space's report, and fills in all but `cells_reached`.
  void index_sites(const SparseIndex& index, std::int64_t cells, const IndexSpace& space,
                   Stream stream);
  void compare_sites(const TensorView& indices, const SparseSites& sites, Stream stream);
  void decode_sites(const SparseSites& sites, Stream stream);
  // Lists each cell's key once, in no fixed order, and adds their number to `count`.
  void collect_cells(const SparseSpread& spread, const Candidates& candidates,
                     const SpreadSpace& space, std::int64_t* count, Stream stream);

  void link_sites(const SparseSites& coarse, const SparseSites& fine, const SparseWindow& window,
                  bool submanifold, const SparseTable& table, Scratch& scratch, Stream stream);
  void reverse_table(const SparseTable& table, const Buffer& reverse, Stream stream);
  void sort_table(const SparseMaskSort& tables, const MaskSortSpace& space, Stream stream))
// clang-format on

}  // namespace pumice
