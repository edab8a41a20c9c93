// LayerNorm and RMSNorm over rows of `width` elements.
//
//   x = input, or input + residual rounded to the dtype of `sum`
//   output = (x - mean) * rstd * weight + bias,  rstd = 1 / sqrt(mean((x - mean)^2) + eps)
//
// For RMSNorm `mean` is zero. Every tensor may be float32, bfloat16 or float16 unless its comment
// says otherwise; arithmetic is float32. Views may have any strides, and their elements form rows
// in row-major order. Results are overwritten, never accumulated into. `output` and `sum` may each
// be the very memory of a contiguous `input` or `residual`; any other overlap is refused.
#pragma once

#include <cstdint>
#include <optional>

#include "pumice/tensor.h"

namespace pumice {

enum class NormKind : std::uint8_t { layer, rms };

struct NormForward {
  NormKind kind = NormKind::layer;
  std::int64_t width = 0;
  double eps = 1e-5;
  // Rounds to the output's dtype after normalizing and after scaling too, as apex does.
  bool round_each_step = false;

  TensorView input;
  std::optional<TensorView> residual;
  Buffer weight;  // optional
  Buffer bias;    // optional

  Buffer output;
  Buffer sum;   // only with a residual; float32 unless input and residual share a dtype
  Buffer mean;  // optional; float32, one a row; LayerNorm only
  Buffer rstd;  // optional; float32, one a row
};

struct NormBackward {
  NormKind kind = NormKind::layer;
  std::int64_t width = 0;
  // `saved` is the output, and (saved - bias) / weight stands for the normalized value. A zero
  // weight has erased that value: it is refused on the CPU and gives NaN on CUDA. A weight that is
  // small beside its bias enlarges the output's rounding error, so save x for such a layer.
  bool from_output = false;

  TensorView grad_output;
  std::optional<TensorView> grad_sum;  // added to grad_input, and of its dtype
  TensorView saved;                    // x in grad_input's dtype, or the output in grad_output's
  Buffer weight;                       // if the forward pass had one
  Buffer bias;                         // likewise; read only with from_output
  Buffer mean;                         // LayerNorm only, and not with from_output
  Buffer rstd;

  // Each is optional. grad_input is also the residual's gradient.
  Buffer grad_input;
  Buffer grad_weight;
  Buffer grad_bias;
};

// The scratch memory that a call needs on its tensors' device, at a multiple of 16 bytes.
std::int64_t workspace_bytes(const NormForward& arguments);
std::int64_t workspace_bytes(const NormBackward& arguments);

void norm_forward(const NormForward& arguments, const Buffer& workspace, Stream stream = {});
void norm_backward(const NormBackward& arguments, const Buffer& workspace, Stream stream = {});

}  // namespace pumice
