// Argument checks that voxelization, pooling and dense conversion share.
#pragma once

#include "sparse/calls.h"
#include "sparse/maps/checks.h"
#include "sparse/row_kernels.h"
#include "sparse/target.h"

namespace pumice {

void check_matrix(std::string_view op, std::string_view argument, const TensorView& view);

Lists checked_lists(std::string_view op, const RowLists& lists, Device device,
                    const SparseCall& call);

}  // namespace pumice
