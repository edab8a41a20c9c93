// Convolution over a table of neighbours, which sparse.h builds:
//
//   output[row] = bias + sum over taps of weight[:, tap, :] * input[the row's neighbour at the tap]
//
// The input's gradient is sparse_conv over the reverse table, with the weight's outputs and inputs
// exchanged. Results are overwritten, and must not overlap any other argument. Rows are numbered in
// int32; offsets into features have 64 bits. On CUDA nothing waits for the device, so an order is
// not checked there: a column whose row is out of range is left out.
#pragma once

#include <cstdint>
#include <span>

#include "pumice/tensor.h"

namespace pumice {

struct SparseTable {
  std::int64_t taps = 0;
  Buffer neighbours;  // int32 [taps, columns]: a row of the other side, or -1
  Buffer order;       // int32, a permutation: the row of each column; optional if they are the same
};

// The neighbours of each output row, in one table or in several for successive runs of taps.
struct SparseRoute {
  std::span<const SparseTable> tables;
  // The taps are listed backwards, which reverses a submanifold table.
  bool mirrored = false;
  // Multiplies whole tiles of rows, with zeros for missing neighbours, instead of lists of pairs.
  // The tables should come from sparse_sort_by_mask.
  bool implicit = false;
};

// The floating tensors of a call share one dtype: float32, bfloat16 or float16. Sums are float32.
struct SparseConv {
  SparseRoute route;
  TensorView input;   // [input rows, groups * inputs], contiguous
  TensorView weight;  // [groups, outputs, taps, inputs]
  Buffer bias;        // optional
  TensorView output;  // [output rows, groups * outputs], contiguous
  // Lets CUDA round float32 operands to TF32. The CPU never does.
  bool allow_tf32 = false;
  // Stores zero in place of a negative result, for inference. A NaN stays.
  bool relu = false;
};

struct SparseWeightGradient {
  SparseRoute route;
  TensorView input;        // contiguous
  TensorView grad_output;  // contiguous
  TensorView grad_weight;
  bool allow_tf32 = false;
};

struct SparseBiasGradient {
  TensorView grad_output;  // contiguous
  Buffer grad_bias;
};

// The scratch memory that a call needs on its tensors' device, with the present thread count.
std::int64_t workspace_bytes(const SparseConv& arguments);
std::int64_t workspace_bytes(const SparseWeightGradient& arguments);
std::int64_t workspace_bytes(const SparseBiasGradient& arguments);

void sparse_conv(const SparseConv& arguments, const Buffer& workspace, Stream stream = {});
void sparse_conv_weight_gradient(const SparseWeightGradient& arguments, const Buffer& workspace,
                                 Stream stream = {});
void sparse_conv_bias_gradient(const SparseBiasGradient& arguments, const Buffer& workspace,
                               Stream stream = {});

}  // namespace pumice
