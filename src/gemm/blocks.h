// A block of the output, from its first sums to their store.
#pragma once

#include "gemm/packed.h"

namespace pumice::PUMICE_TARGET {

// A rectangle of the output.
struct Block {
  std::int64_t first_row, rows;
  std::int64_t first_column, columns;
};

struct alignas(64) BlockSums {
  float sums[block_rows * block_columns];
  ExpectedErrors errors;
};

// Where a thread packs a block's operands again, as floats.
struct alignas(64) RetrySpace {
  float left[block_rows * run_length];
  float right[block_columns * run_length];
};

// The bias, and the earlier output if the product accumulates.
void start_sums(const gemm::Job& job, Block block, float* sums);
void store_sums(const gemm::Job& job, Block block, const float* sums);
Destination destination_of(const gemm::Job& job, Block block);

// Computes the block's sums again, from the start.
void retry_in_floats(const gemm::Job& job, Block block, float* sums, RetrySpace& space);

}  // namespace pumice::PUMICE_TARGET
