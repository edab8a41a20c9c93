// A convolution and its gradients on the CPU, once their arguments are checked.
#pragma once

#include <span>

#include "pumice/sparse_conv.h"
#include "sparse/conv/jobs.h"

namespace pumice {

std::int64_t task_bytes(const SparseConv& arguments, const ConvShape& shape);
std::int64_t task_bytes(const SparseWeightGradient& arguments, const ConvShape& shape);
std::int64_t task_bytes(const SparseBiasGradient& arguments);

void run_tasks(const SparseConv& arguments, const ConvShape& shape,
               std::span<const ConvTable> tables, const StridedWeight& strided,
               const Buffer& workspace);
void run_tasks(const SparseWeightGradient& arguments, const ConvShape& shape,
               std::span<const ConvTable> tables, const StridedWeight& strided,
               const Buffer& workspace);
void run_tasks(const SparseBiasGradient& arguments, const Buffer& workspace);

}  // namespace pumice
