// The kernels of voxelization, pooling and dense conversion. On the CPU, each call does one
// task's share; on CUDA it queues the whole.
#pragma once

#include "core/dispatch.h"
#include "core/portable.h"
#include "pumice/sparse_ops.h"

namespace pumice {

class Scratch;

// Checked RowLists.
struct Lists {
  const std::int32_t* members;
  const std::int32_t* spans;  // null for a table
  std::int64_t count;
  std::int64_t slots;
  std::int64_t list_stride;
  std::int64_t slot_stride;

  [[nodiscard]] PUMICE_INLINE std::int64_t length(std::int64_t list) const {
    return spans ? spans[(2 * list) + 1] : slots;
  }
  [[nodiscard]] PUMICE_INLINE const std::int32_t* first(std::int64_t list) const {
    return members + (spans ? spans[2 * list] * slot_stride : list * list_stride);
  }
};

// A backward pass is a sum too, of the share of each gradient that the row is due.
enum class PoolRule : std::uint8_t {
  sum,
  mean,
  max,
  max_or_zero,
  mean_backward,
  max_backward,
  max_or_zero_backward
};

struct PoolJob {
  PoolRule rule;
  DType dtype;
  Lists lists;
  std::int64_t rows;
  std::int64_t channels;
  const void* source;
  void* result;
  std::int32_t* record;        // written going forward, read going backward
  const void* forward_input;   // max_or_zero_backward
  const void* forward_output;  // max_or_zero_backward
};

// A longer list is reduced in pieces of this length, which threads share, and those are then
// merged in order. That also keeps the rounding error of a long sum small.
constexpr std::int64_t piece_length = 256;

// The results of consecutive pieces.
struct Pieces {
  float* values;          // [pieces, channels]
  std::int32_t* winners;  // [pieces, channels], for max
  std::int32_t* counts;   // [pieces]
};

// One coordinate of each point.
struct PointAxis {
  const void* first;
  std::int64_t stride;
  bool is_double;
  double origin;
  double size;
  std::int32_t cells;
};

// A coordinate's cell with its fraction, or -1 if that is negative, NaN or beyond an int32.
template <class Real>
PUMICE_INLINE Real place_on_axis(Real x, Real origin, Real size) {
  // A true division: multiplying by the reciprocal would move points on a cell's edge.
  const Real place = (x - origin) / size;
  const Real not_below = place >= 0 ? place : -1;
  return not_below < Real{0x1p31} ? not_below : -1;
}

// A checked Voxelize that can be a kernel's parameter.
struct VoxelJob {
  static constexpr int most_axes = 8;

  TensorView points;
  const std::int64_t* batch;
  double origin[most_axes];
  double size[most_axes];
  std::int64_t grid[1 + most_axes];
  std::int64_t outside;  // the key of a point in no voxel
  std::int64_t room;
  bool in_order_of_appearance;
  std::int32_t* voxel_of_point;
  std::int32_t* members;
  std::int32_t* spans;
  std::int32_t* indices;
};

struct VoxelReport {
  std::int32_t voxels;
  std::int32_t first_bad_entry_from_end;  // of the batch, or zero
};

struct GroupJob {
  const std::int32_t* group_of_row;
  std::int64_t stride;
  std::int64_t rows;
  std::int64_t groups;
  std::int32_t* members;
  std::int32_t* spans;
};

struct GatherJob {
  Lists lists;
  const char* input;
  const char* filler;
  char* output;
  std::int64_t rows;
  std::int64_t slots;
  std::int64_t bytes;  // of a row
  bool filler_for_each_list;
};

// A dense tensor in contiguous memory. With the channels last, all its cells count as one entry.
struct DenseLayout {
  char* data;
  std::int64_t entries;
  std::int64_t cells;  // of each entry
  std::int64_t channels;
  std::int64_t element;  // bytes
  bool channels_last;

  [[nodiscard]] std::int64_t channel_stride() const { return channels_last ? 1 : cells; }
};

// clang-format off
PUMICE_DECLARE_KERNEL(
  // Leaves out the lists that are longer than a piece.
  void pool_short_lists(const PoolJob& job, std::int64_t begin, std::int64_t end);
  void pool_piece(const PoolJob& job, std::int64_t list, std::int64_t piece, const Pieces& pieces);
  void merge_pieces(const PoolJob& job, std::int64_t list, const Pieces& pieces);

  // Appends the axis to each key, as its last digit. A key is negative once its point is outside.
  void append_cells(const PointAxis& axis, std::int64_t begin, std::int64_t end, std::int64_t* keys);

  // `first` is the first channel of the first of `cells` consecutive cells.
  void mark_active(const void* first, DType dtype, std::int64_t cells, std::int64_t channels,
                   std::int64_t channel_stride, std::uint8_t* active))

// For CUDA only.
PUMICE_DECLARE_KERNEL(
  void pool_lists(const PoolJob& job, Scratch& scratch, Stream stream);
  void find_voxels(const VoxelJob& job, VoxelReport* report, Scratch& scratch, Stream stream);
  void list_groups(const GroupJob& job, Scratch& scratch, Stream stream);
  void gather_slots(const GatherJob& job, Stream stream);
  // Indices are inside the grid. With `distinct`, no two rows share a cell.
  void scatter_cells(const Buffer& features, const Buffer& indices, const TensorView& dense,
                     bool distinct, Scratch& scratch, Stream stream);
  void gather_cells(const TensorView& dense, const Buffer& indices, const Buffer& features,
                    Stream stream);
  void mark_active_cells(const DenseLayout& layout, DType dtype, std::uint8_t* active,
                         Stream stream))
// clang-format on

}  // namespace pumice
