// Scaled dot-product attention on the CPU, in memory that is linear in the lengths.
//
//   output = dropout(softmax(scale * query key^T + mask)) value
//
// Tensors are [batch, heads, length, features], float32, bfloat16 or float16, with any strides but
// for contiguous features. Arithmetic is float32. Consecutive query heads share each head of the
// keys and values. A query that sees no key gives zeros. Results are overwritten.
#pragma once

#include <cstdint>
#include <optional>

#include "pumice/tensor.h"

namespace pumice {

struct AttentionForward {
  TensorView query, key, value;
  // [batch, heads, queries, keys], with any strides. Floats are added; in uint8, zero hides a key.
  std::optional<TensorView> mask;
  double scale = 1;
  bool causal = false;      // query i sees no key after i
  std::int64_t window = 0;  // if positive, query i sees only keys j with |i - j| < window
  double dropout = 0;       // the probability of dropping a weight
  std::uint64_t seed = 0;   // decides which

  TensorView output;
  Buffer statistics;  // float32; for each query, its largest score and 1 / the softmax's sum
};

struct AttentionBackward {
  AttentionForward forward;  // as it was run
  TensorView grad_output;
  TensorView grad_query, grad_key, grad_value;
};

// The scratch memory that a call needs, at a multiple of 16 bytes.
std::int64_t workspace_bytes(const AttentionForward& arguments);
std::int64_t workspace_bytes(const AttentionBackward& arguments);

void attention_forward(const AttentionForward& arguments, const Buffer& workspace);
void attention_backward(const AttentionBackward& arguments, const Buffer& workspace);

}  // namespace pumice
