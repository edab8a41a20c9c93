// What the kernels receive: checked operands. pumice/batch_norm.h gives their meaning.
#pragma once

#include <cstdint>

#include "core/dispatch.h"
#include "pumice/batch_norm.h"
#include "rows/operand.h"

namespace pumice::batch_norm {

using rows::Operand;

struct Forward {
  std::int64_t rows, channels;
  BatchStatistics statistics;
  bool relu;
  double eps, momentum;
  Operand input, residual, weight, bias, running_mean, running_var, output, next_mean, next_var;
  float* coefficients;
};

struct Backward {
  std::int64_t rows, channels;
  bool batch_statistics, relu;
  Operand grad_output, input, output, grad_input, grad_residual, grad_weight, grad_bias;
  const float* coefficients;

  [[nodiscard]] PUMICE_INLINE bool needs_sums() const {
    return grad_weight.data != nullptr || grad_bias.data != nullptr ||
           (batch_statistics && grad_input.data != nullptr);
  }
  [[nodiscard]] PUMICE_INLINE bool writes_rows() const {
    return grad_input.data != nullptr || grad_residual.data != nullptr;
  }
};

}  // namespace pumice::batch_norm

namespace pumice {

// There is at least one channel. Without `sums`, the pass adds up no columns.
PUMICE_DECLARE_KERNEL(std::int64_t batch_norm_bytes(std::int64_t rows, std::int64_t channels,
                                                    bool sums))
PUMICE_DECLARE_KERNEL(void run_batch_norm_forward(const batch_norm::Forward& job, void* workspace,
                                                  Stream stream))
PUMICE_DECLARE_KERNEL(void run_batch_norm_backward(const batch_norm::Backward& job, void* workspace,
                                                   Stream stream))

}  // namespace pumice
