// What the attention kernels receive. pumice/attention.h gives the meaning.
#pragma once

#include <cstdint>

#include "core/dispatch.h"
#include "core/portable.h"

namespace pumice::attention {

struct Heads {
  void* data;
  DType dtype;
  std::int64_t batch_stride, head_stride, row_stride, column_stride;
  std::int64_t width;

  [[nodiscard]] PUMICE_INLINE std::int64_t offset(std::int64_t batch, std::int64_t head,
                                                  std::int64_t row) const {
    return (batch * batch_stride) + (head * head_stride) + (row * row_stride);
  }
};

struct Forward {
  std::int64_t batches, heads, group, queries, keys;
  Heads query, key, value, mask, output;
  float* statistics;
  float scale;
  // Query i sees keys from i - behind to i + ahead. Neither is more than queries + keys.
  std::int64_t behind, ahead;
  std::uint32_t drop_below;  // of 2^24
  float kept_factor;
  std::uint64_t seed;
  std::int64_t workers;
};

struct Backward : Forward {
  Heads grad_output, grad_query, grad_key, grad_value;
};

}  // namespace pumice::attention

namespace pumice {

// There is at least one batch and one head.
PUMICE_DECLARE_KERNEL(std::int64_t attention_floats(const attention::Forward& job))
PUMICE_DECLARE_KERNEL(void run_attention(const attention::Forward& job, float* workspace))
PUMICE_DECLARE_KERNEL(std::int64_t attention_backward_floats(const attention::Backward& job))
PUMICE_DECLARE_KERNEL(void run_attention_backward(const attention::Backward& job, float* workspace))

}  // namespace pumice
