// The sparse operators as the bindings call them: with torch's memory, and with fewer waits.
#pragma once

#include <utility>

#include "core/scratch.h"
#include "pumice/sparse.h"
#include "pumice/sparse_ops.h"

namespace pumice {

struct SparseCall {
  Stream stream;
  Scratch& scratch;
  // Spans, groups and indices were made by Pumice: in range, and no two rows in one cell. A device
  // then need not be waited for to check them.
  bool trusted = false;
};

// sparse_index, and sparse_spread of its sites, with one wait for both results.
std::pair<SparseIndexReport, std::int64_t> sparse_index_and_spread(const SparseIndex& index,
                                                                   const Buffer& index_workspace,
                                                                   const SparseSpread& spread,
                                                                   const Buffer& spread_workspace,
                                                                   Stream stream);

// For a device only. It does not wait: if `indices` differ from the sites', the device fails.
void assert_same_indices(const TensorView& indices, const SparseSites& sites, Stream stream);

void sparse_link(const SparseSites& coarse, const SparseSites& fine, const SparseWindow& window,
                 bool submanifold, const Buffer& neighbours, const SparseCall& call);

std::int64_t voxelize(std::string_view op, const Voxelize& arguments, const SparseCall& call);
void group_rows(std::string_view op, const TensorView& group_of_row, const Buffer& members,
                const Buffer& spans, const SparseCall& call);
void pool_rows(std::string_view op, const PoolRows& arguments, const SparseCall& call);
void pool_rows_backward(std::string_view op, const PoolRowsBackward& arguments,
                        const SparseCall& call);
void gather_rows(std::string_view op, const TensorView& input, const RowLists& lists,
                 const Buffer& filler, const TensorView& output, const SparseCall& call);
void scatter_to_dense(std::string_view op, const Buffer& features, const Buffer& indices,
                      const TensorView& dense, const SparseCall& call);
void gather_from_dense(std::string_view op, const TensorView& dense, const Buffer& indices,
                       const Buffer& features, const SparseCall& call);

}  // namespace pumice
