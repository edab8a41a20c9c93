// What sparse tensors need besides convolution: voxelization, pooling, and conversion to and from
// dense. Rows are numbered with int32 and offsets are 64-bit. Results are overwritten, and must not
// overlap an operand. `op` names the caller in errors.
//
// Buffers may be on a CUDA device, with a stream of that device, and the results are the CPU's.
// A call waits for the stream once if it counts voxels, or has spans, groups or indices to check.
// Scratch memory comes from cudaMallocAsync.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "pumice/tensor.h"

namespace pumice {

// For each row of a result, the rows of an operand that it is made from. A member that is not a row
// of the operand, such as -1, is skipped.
struct RowLists {
  TensorView members;  // int32 of any strides: [lists, slots], or with `spans` one dimension
  std::optional<TensorView> spans;  // int32 [lists, 2]: each list's start in `members`, and length
};

// The cell of a point is floor((point - origin) / size) on each axis, in the points' dtype. A point
// outside the grid, or with a NaN, belongs to no voxel.
struct Voxelize {
  TensorView points;  // float32 or float64 [points, axes], of any strides
  Buffer batch;       // optional; int64, one a point
  std::span<const double> origin;
  std::span<const double> size;
  std::span<const std::int64_t> grid;  // the batch size, then the cells on each axis
  // Voxels are numbered by their first point, instead of by batch entry and coordinates.
  bool in_order_of_appearance = false;

  // All are int32. `spans` has room for some number of voxels, and later ones are dropped.
  Buffer voxel_of_point;  // -1 for none
  Buffer members;         // one a point; with `spans`, each voxel's points in rising order
  Buffer spans;
  Buffer indices;  // [room, 1 + axes]
};

// Returns the number of voxels.
std::int64_t voxelize(std::string_view op, const Voxelize& arguments, Stream stream = {});

// Lists the rows of each group, in rising order. `group_of_row` is int32 of any stride, with -1 for
// none; `members` has as many elements, and `spans` two for each group.
void group_rows(std::string_view op, const TensorView& group_of_row, const Buffer& members,
                const Buffer& spans, Stream stream = {});

// An empty list gives zero.
enum class Reduction : std::uint8_t {
  sum,
  mean,
  max,          // as torch's: NaN wins, and the first of equals gets the gradient
  max_or_zero,  // as spconv's: starts from 0, ignores NaN, and all equals get the gradient
};

// Matrices are contiguous, and all float32, all bfloat16 or all float16. Sums are float32.
struct PoolRows {
  Reduction reduction = Reduction::sum;
  TensorView input;  // [rows, channels]
  RowLists lists;

  Buffer output;  // [lists, channels]
  // Optional, int32. For mean, each list's count of rows; for max, the row behind each element.
  Buffer record;
};

struct PoolRowsBackward {
  Reduction reduction = Reduction::sum;
  TensorView grad_output;
  RowLists lists;  // for each input row, the output rows that it went into
  Buffer record;   // mean and max
  Buffer input;    // max_or_zero
  Buffer output;   // max_or_zero

  Buffer grad_input;
};

void pool_rows(std::string_view op, const PoolRows& arguments, Stream stream = {});
void pool_rows_backward(std::string_view op, const PoolRowsBackward& arguments, Stream stream = {});

// The copies below take any dtype.

// output[list, slot] is the row of `input` in that slot of that list, or else `filler`: one row, or
// one for each list. `input` is a contiguous matrix, and `output` is [lists, slots, channels].
void gather_rows(std::string_view op, const TensorView& input, const RowLists& lists,
                 const Buffer& filler, const TensorView& output, Stream stream = {});

// In these three, `dense` is a view of shape [batch, *cells, channels], `features` is a contiguous
// matrix, and `indices` is int32 [rows, 1 + axes], batch first.

// Cells without a row become zero; of two rows in one cell the later stays. The memory of `dense`
// is contiguous, with the channels either last or next after the batch.
void scatter_to_dense(std::string_view op, const Buffer& features, const Buffer& indices,
                      const TensorView& dense, Stream stream = {});

// `dense` may have any strides.
void gather_from_dense(std::string_view op, const TensorView& dense, const Buffer& indices,
                       const Buffer& features, Stream stream = {});

// Sets a uint8 for each cell: whether any channel is other than zero. `dense` is laid out as for
// scatter_to_dense.
void find_active_cells(std::string_view op, const TensorView& dense, const Buffer& active,
                       Stream stream = {});

}  // namespace pumice
