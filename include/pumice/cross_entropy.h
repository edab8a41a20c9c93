// Cross entropy over a slice of the vocabulary at a time, so that no caller needs all logits at
// once.
//
//   z = logit * logit_scale, and then soft_cap * tanh(z / soft_cap) if soft_cap > 0
//
// A token's loss is log(sum) + maximum - z[target], from its statistics after the last slice.
// Arithmetic is float32. A logit of -inf has probability zero, and NaN makes the sum NaN.
#pragma once

#include <cstdint>

#include "pumice/tensor.h"

namespace pumice {

struct LogitSlice {
  TensorView logits;    // [tokens, words]; float32, bfloat16 or float16; each row contiguous
  Buffer target;        // int64, one a token; a word outside the slice matches nothing
  Buffer class_weight;  // optional, else ones; float32, one for each word of the slice
  std::int64_t first_word = 0;
  double logit_scale = 1;
  double soft_cap = 0;
};

// `statistics` has four float32 for each token: the maximum of z, the sum of exp(z - maximum),
// z[target] or else zero, and the sum of class_weight * z, which label smoothing needs. The slice
// whose first_word is zero overwrites them, and each other slice is merged into them.
void cross_entropy_measure(const LogitSlice& slice, const Buffer& statistics, Stream stream = {});

// `factors` has three float32 for each token, (a, b, c), and `statistics` covers all slices.
//
//   grad = (a * exp(z - maximum) / sum - b * onehot(target) - c * class_weight) * dz/dlogit
//
// A token whose factors are all zero gets zeros, whatever its logits hold. `grad` has the logits'
// shape and any of their dtypes. It may be their very memory, with the same strides and element
// size.
void cross_entropy_gradient(const LogitSlice& slice, const Buffer& statistics,
                            const Buffer& factors, const TensorView& grad, Stream stream = {});

}  // namespace pumice
