// The gate of a gated linear unit: output = activation(gate) * up, element by element.
//
// All views have one shape, and each may be float32, bfloat16 or float16; arithmetic is float32.
// Their last dimension is contiguous and the others may have any strides, so `gate` and `up` can be
// the halves of one projection. Results are overwritten, and must overlap no other argument.
#pragma once

#include <cstdint>
#include <optional>

#include "pumice/tensor.h"

namespace pumice {

enum class Activation : std::uint8_t { silu, gelu, gelu_tanh };

struct SwigluForward {
  Activation activation = Activation::silu;
  TensorView gate;
  std::optional<TensorView> up;  // ones if absent
  TensorView output;
};

struct SwigluBackward {
  Activation activation = Activation::silu;
  TensorView gate;
  std::optional<TensorView> up;
  TensorView grad_output;

  std::optional<TensorView> grad_gate;
  std::optional<TensorView> grad_up;
};

void swiglu_forward(const SwigluForward& arguments, Stream stream = {});
void swiglu_backward(const SwigluBackward& arguments, Stream stream = {});

}  // namespace pumice
