// What the cross entropy kernels receive. pumice/cross_entropy.h gives the meaning.
#pragma once

#include "core/dispatch.h"
#include "rows/row_set.h"

namespace pumice::cross_entropy {

// The places in the RowSet.
constexpr int logits = 0;
constexpr int class_weight = 1;
constexpr int grad = 2;

struct Statistics {
  float maximum, sum, at_target, weighted_sum;
};

struct Factors {
  float softmax, target, smoothing;
};

struct Slice {
  const std::int64_t* targets;
  std::int64_t first_word;
  float scale, cap, inverse_cap;
  Statistics* statistics;
};

}  // namespace pumice::cross_entropy

namespace pumice {

PUMICE_DECLARE_KERNEL(void run_cross_entropy_measure(const rows::RowSet& set,
                                                     const cross_entropy::Slice& slice,
                                                     Stream stream))
PUMICE_DECLARE_KERNEL(void run_cross_entropy_gradient(const rows::RowSet& set,
                                                      const cross_entropy::Slice& slice,
                                                      const cross_entropy::Factors* factors,
                                                      Stream stream))

}  // namespace pumice
