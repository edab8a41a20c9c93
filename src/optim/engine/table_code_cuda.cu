#include "formats/table.h"
#include "optim/engine/table_code.h"
#include "optim/engine/tile_cuda.h"

namespace pumice::PUMICE_TARGET {
namespace {

using optim::TableJob;

// The padding of the last tile takes the last scale.
PUMICE_DEVICE_INLINE float& scale_of(const TableJob& job, TileSpan span, int e) {
  const std::int64_t quad = span.first + TileSpan::place_of(e - (e % quad_size));
  return job.scales[smaller(quad >> job.block_shift, job.scale_count - 1)];
}

__global__ void decode(TableJob job) {
  for_each_tile(job, [&](TileSpan span) {
    RawElements codes;
    codes.load(job.codes, 1, nullptr, span);
    store_operand(job.values, nullptr, span, [&](auto, int e) {
      return job.table[codes.get<std::uint8_t>(e)] * scale_of(job, span, e);
    });
  });
}

__global__ void measure(TableJob job) {
  constexpr int lanes_per_block = optim::smallest_block / quad_size;
  for_each_tile(job, [&](TileSpan span) {
    float values[lane_elements];
    to_floats(load_operand(job.values, nullptr, span), job.values.dtype, values);
    PUMICE_UNROLL
    for (int quad = 0; quad < lane_elements; quad += quad_size) {
      std::int32_t largest = 0;
      PUMICE_UNROLL
      for (int e = 0; e < quad_size; ++e) largest = max(largest, magnitude_bits(values[quad + e]));
      for (int mask = 1; mask < lanes_per_block; mask *= 2) {
        largest = max(largest, shuffle_xor(largest, mask));
      }
      if (lane_index() % lanes_per_block == 0) raise_to(scale_of(job, span, quad), largest);
    }
  });
}

__global__ void encode(TableJob job) {
  for_each_tile(job, [&](TileSpan span) {
    float values[lane_elements];
    to_floats(load_operand(job.values, nullptr, span), job.values.dtype, values);
    RawElements codes;
    PUMICE_UNROLL
    for (int e = 0; e < lane_elements; ++e) {
      const int code = nearest_level(job.table, values[e], scale_of(job, span, e));
      codes.set(e, static_cast<std::uint8_t>(code));
    }
    codes.store<1>(job.codes, nullptr, span);
  });
}

}  // namespace

void table_task(const TableJob& job, Stream stream) {
  const LaunchShape shape{.blocks = ceil_div(job.count, optim::cuda_chunk_size),
                          .threads = block_threads};
  if (job.task == optim::TableTask::decode) {
    launch("dequantize", decode, shape, stream, job);
    return;
  }
  if (job.task == optim::TableTask::measure_and_encode) {
    fill_zero_async(job.scales, job.scale_count * std::int64_t{sizeof(float)}, stream);
    launch("block maxima", measure, shape, stream, job);
  }
  launch("quantize", encode, shape, stream, job);
}

}  // namespace pumice::PUMICE_TARGET
