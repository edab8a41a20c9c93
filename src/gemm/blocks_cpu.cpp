#include "gemm/blocks.h"

namespace pumice::PUMICE_TARGET {

using gemm::Job;

void start_sums(const Job& job, Block block, float* sums) {
  alignas(64) float bias[block_columns]{};
  alignas(64) float earlier[block_columns]{};
  if (job.bias != nullptr) {
    widen(bias, element_at(job.bias, job.bias_dtype, block.first_column), job.bias_dtype,
          block.columns);
    round_in_place(bias, job.left.precision, block_columns);
  }
  const std::int64_t rows = round_up(block.rows, product_tile_height);
  for (std::int64_t row = 0; row < rows; ++row, sums += block_columns) {
    if (job.accumulate && row < block.rows) {
      const std::int64_t at = ((block.first_row + row) * job.output_stride) + block.first_column;
      widen(earlier, element_at(job.output, job.output_dtype, at), job.output_dtype, block.columns);
    }
    for (std::int64_t j = 0; j < block_columns; j += lanes) {
      store(sums + j, load(bias + j) + load(earlier + j));
    }
  }
}

Destination destination_of(const Job& job, Block block) {
  const std::int64_t size = job.output_dtype == DType::float32 ? 4 : 2;
  const std::int64_t at = (block.first_row * job.output_stride) + block.first_column;
  return {static_cast<const char*>(job.output) + (at * size), job.output_stride * size, size};
}

void store_sums(const Job& job, Block block, const float* sums) {
  for (std::int64_t row = 0; row < block.rows; ++row) {
    narrow_to(job.output, job.output_dtype,
              ((block.first_row + row) * job.output_stride) + block.first_column,
              sums + (row * block_columns), block.columns);
  }
}

void retry_in_floats(const Job& job, Block block, float* sums, RetrySpace& space) {
  PackedLeft<FloatPanels> left(block_rows, run_length);
  PackedRight<FloatPanels> right(block_columns, run_length);
  left.words = space.left;
  right.words = space.right;
  start_sums(job, block, sums);
  for (std::int64_t done = 0; done < job.depth; done += run_length) {
    const std::int64_t depth = smaller(job.depth - done, run_length);
    left.pack(job.left, {block.first_row, block.rows, done, depth});
    right.pack(job.right, {block.first_column, block.columns, done, depth});
    add_block(sums, left, block.rows, right, 0, block.columns, depth, destination_of(job, block));
  }
}

}  // namespace pumice::PUMICE_TARGET
