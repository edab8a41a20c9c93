// The kernels of voxelization, pooling and dense conversion. Each call does one task's share.
#pragma once

#include "core/dispatch.h"
#include "core/portable.h"
#include "pumice/sparse_ops.h"

namespace pumice {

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
// clang-format on

}  // namespace pumice
