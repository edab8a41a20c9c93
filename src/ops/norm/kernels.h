// What the normalization kernels receive: checked, contiguous operands. pumice/norm.h gives their
// meaning.
#pragma once

#include <cstdint>

#include "core/dispatch.h"
#include "core/strides.h"
#include "rows/operand.h"

namespace pumice::norm {

using rows::Operand;

struct Forward {
  std::int64_t rows, width;
  bool centered, round_each_step;
  float eps;
  Operand input, residual, weight, bias, output, sum;
  float *mean, *rstd;
};

struct Backward {
  std::int64_t rows, width;
  bool centered, from_output;
  Operand grad_output, grad_sum, saved, weight, bias, grad_input, grad_weight, grad_bias;
  const float *mean, *rstd;
};

// Copies `count` strided elements into contiguous memory.
struct Packing {
  Operand from;
  Strides strides;
  std::int64_t count;
  void* to;
};

}  // namespace pumice::norm

namespace pumice {

// The width is positive, and so are the forward pass's rows.
PUMICE_DECLARE_KERNEL(std::int64_t norm_forward_floats(const norm::Forward& problem, Device device))
PUMICE_DECLARE_KERNEL(void run_norm_forward(const norm::Forward& problem, float* workspace,
                                            Stream stream))
PUMICE_DECLARE_KERNEL(std::int64_t norm_backward_floats(const norm::Backward& problem,
                                                        Device device))
PUMICE_DECLARE_KERNEL(void run_norm_backward(const norm::Backward& problem, float* workspace,
                                             Stream stream))
PUMICE_DECLARE_KERNEL(void run_norm_packing(const norm::Packing& packing, Stream stream))

}  // namespace pumice
