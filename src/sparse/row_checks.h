// Argument checks that voxelization, pooling and dense conversion share.
#pragma once

#include "sparse/row_kernels.h"

namespace pumice {

void check_matrix(std::string_view op, std::string_view argument, const TensorView& view);

// Rows are numbered with int32.
void check_row_count(std::string_view op, std::string_view argument, std::int64_t rows);

Lists checked_lists(std::string_view op, const RowLists& lists, Device device);

// The number of cells, which must leave room for a 64-bit key.
std::int64_t checked_volume(std::string_view op, std::span<const std::int64_t> grid);

}  // namespace pumice
