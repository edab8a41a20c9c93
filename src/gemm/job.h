// What the product's kernels receive. pumice/gemm.h gives the meaning.
#pragma once

#include <cstdint>

#include "core/dispatch.h"
#include "core/portable.h"

namespace pumice::gemm {

// What each 32-bit word of an operand of gemm/gathered.h holds.
enum class Words : std::uint8_t {
  floats,
  bfloat16_pairs,
  // Each line is a run of gemm/integer_panels.h. These two differ only in their instructions.
  integer_pairs,
  vnni_pairs
};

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

// The fastest words that bfloat16 values can be given to gemm/gathered.h in.
PUMICE_DECLARE_KERNEL(gemm::Words words_for_bfloat16(bool has_vnni))

}  // namespace pumice
