// The rotary position embedding. The first R features of each row turn in pairs, and the rest are
// copied. R is the last size of `cos` and `sin`, and is even. For each pair (i, j):
//
//   output[i] = input[i] * cos[i] - input[j] * sin[i]
//   output[j] = input[j] * cos[j] + input[i] * sin[j]
//
// Each view may be float32, bfloat16 or float16; arithmetic is float32. Their last dimension is
// contiguous and the others may have any strides. `output` must overlap no other argument.
#pragma once

#include "pumice/tensor.h"

namespace pumice {

struct Rope {
  // The pairs are (2k, 2k + 1), and otherwise (k, k + R / 2).
  bool interleaved = false;
  // Applies the transposed map, which turns the output's gradient into the input's.
  bool transposed = false;

  TensorView input;
  TensorView cos;  // its other dimensions broadcast to the input's
  TensorView sin;  // likewise
  TensorView output;
};

void rope(const Rope& arguments, Stream stream = {});

}  // namespace pumice
