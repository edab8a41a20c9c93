// Convolution over the occupied cells of a grid, in one to four dimensions.
//
// sparse_index checks and sorts coordinates. sparse_spread and sparse_decode find the cells of a
// layer that changes them. sparse_link joins two sets of cells in a table, over which
// sparse_conv.h convolves. Results are overwritten, and must not overlap any other argument. Rows
// are numbered in int32.
//
// Buffers may be on a CUDA device, with a stream of that device. The results are the CPU's, but for
// the order by mask. Only sparse_index and sparse_spread wait for the stream, once each.
// sparse_link takes memory for a hash table from cudaMallocAsync.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "pumice/sparse_conv.h"
#include "pumice/tensor.h"

namespace pumice {

constexpr int sparse_max_dimensions = 4;
using SparseAxes = std::array<std::int64_t, sparse_max_dimensions>;

// A key is a cell's row-major number in [batch_size, *shape], which must fit in 63 bits.
struct SparseSites {
  int dimensions = 0;
  std::int64_t batch_size = 0;
  SparseAxes shape{};
  Buffer indices;  // int32 [rows, 1 + dimensions], batch first
  Buffer keys;     // int64, ascending
  Buffer order;    // int32, the row of each key; optional where the rows are sorted
};

// Along each axis, tap t joins coarse cell c to fine cell c * stride - padding + t * dilation.
// Taps are numbered row-major.
struct SparseWindow {
  SparseAxes kernel{1, 1, 1, 1};
  SparseAxes stride{1, 1, 1, 1};
  SparseAxes padding{};
  SparseAxes dilation{1, 1, 1, 1};
};

struct SparseIndex {
  TensorView indices;  // int32 or int64 [rows, 1 + dimensions]
  // The first row of a cell then stands for it, and later ones have no neighbours.
  bool allow_duplicates = false;
  SparseSites sites;  // its three buffers are written
};

struct SparseIndexReport {
  bool sorted = true;
  std::int64_t duplicates = 0;
};

struct SparseSpread {
  SparseSites input;
  SparseWindow window;
  bool transposed = false;  // the input is the coarse side
  SparseAxes output_shape{};
};

struct SparseMaskSort {
  SparseTable table;
  SparseTable sorted;  // written, with its order
};

// The scratch memory that a call needs on its tensors' device, with the present thread count.
std::int64_t workspace_bytes(const SparseIndex& arguments);
std::int64_t workspace_bytes(const SparseSpread& arguments);
std::int64_t workspace_bytes(const SparseMaskSort& arguments);

// Refuses a row outside the grid, and rows that share a cell. The sites are then unusable.
SparseIndexReport sparse_index(const SparseIndex& arguments, const Buffer& workspace,
                               Stream stream = {});

// Returns the number of cells that the input reaches. Their keys begin the workspace.
std::int64_t sparse_spread(const SparseSpread& arguments, const Buffer& workspace,
                           Stream stream = {});

// Writes the indices of sorted sites from their keys.
void sparse_decode(const SparseSites& sites, Stream stream = {});

// Writes the fine neighbours of each coarse key, so the table's order is `coarse.order`. With
// `submanifold` both sides are the same sites, and even a duplicate row is its own centre.
void sparse_link(const SparseSites& coarse, const SparseSites& fine, const SparseWindow& window,
                 bool submanifold, const Buffer& neighbours, Stream stream = {});

// Writes the table of the other side, whose columns are in row order.
void sparse_reverse(const SparseTable& table, const Buffer& neighbours, Stream stream = {});

// Brings together the columns that have neighbours at the same taps.
void sparse_sort_by_mask(const SparseMaskSort& arguments, const Buffer& workspace,
                         Stream stream = {});

}  // namespace pumice
