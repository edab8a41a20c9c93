// What the product's kernels receive. pumice/gemm.h gives the meaning.
#pragma once

#include <cstdint>

#include "core/dispatch.h"
#include "core/portable.h"

namespace pumice::gemm {

// Either operand, as lines along the reduction: the left one's rows or the right one's columns.
struct Lines {
  const void* data;
  DType dtype;
  DType precision;
  std::int64_t count;
  std::int64_t line_stride;
  std::int64_t depth_stride;
};

struct Job {
  Lines left, right;
  std::int64_t depth;
  const void* bias;
  DType bias_dtype;
  void* output;
  DType output_dtype;
  std::int64_t output_stride;
  bool accumulate;
  bool has_vnni;
  std::int64_t workers;
};

}  // namespace pumice::gemm

namespace pumice {

// There is at least one row and one column.
PUMICE_DECLARE_KERNEL(std::int64_t product_bytes(const gemm::Job& job))
PUMICE_DECLARE_KERNEL(void run_product(const gemm::Job& job, void* workspace))

// Whether gemm/gathered.h may be given pairs of bfloat16 values.
PUMICE_DECLARE_KERNEL(bool has_bfloat16_products())

}  // namespace pumice
