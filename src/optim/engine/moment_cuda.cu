#include "optim/engine/codec_tile_cuda.h"
#include "optim/engine/moment.h"

namespace pumice::PUMICE_TARGET {
namespace {

using optim::MomentJob;

__global__ void decode(MomentJob job) {
  for_each_tile(job, [&](TileSpan span) {
    const float scale = job.moment.is_coded() ? job.moment.scale_of(span.index()) : 0;
    float values[lane_elements]{};
    decode_tile(job.moment, span, load_moment(job.moment, span), scale,
                [&](int e) -> float& { return values[e]; });
    store_operand(job.values, nullptr, span, [&](auto, int e) { return values[e]; });
  });
}

// Reads the values that the moment is to hold, and returns the bits of their largest magnitude.
PUMICE_DEVICE_INLINE std::int32_t read_values(const MomentJob& job, TileSpan span,
                                              float (&values)[lane_elements]) {
  to_floats(load_operand(job.values, nullptr, span), job.values.dtype, values);
  std::int32_t largest = 0;
  PUMICE_UNROLL
  for (float& value : values) {
    if (job.moment.is_coded()) reset_if_not_finite(&value, 1);
    largest = max(largest, magnitude_bits(value));
  }
  return warp_max(largest);
}

__global__ void measure(MomentJob job) {
  for_each_tile(job, [&](TileSpan span) {
    float values[lane_elements];
    const std::int32_t largest = read_values(job, span, values);
    if (lane_index() == 0) raise_to(job.moment.scale_of(span.index()), largest);
  });
}

__global__ void set_wide_scales(optim::MomentEntry moment) {
  const std::int64_t i = (std::int64_t{blockIdx.x} * block_threads) + threadIdx.x;
  if (i < moment.scale_count) moment.scales[i] = wide_scale_for(moment.scales[i]);
}

__global__ void encode(MomentJob job) {
  for_each_tile(job, [&](TileSpan span) {
    float values[lane_elements];
    const std::int32_t largest = read_values(job, span, values);
    store_moment(job.moment, span, largest, {.noise = {job.noise_key, span.index()}},
                 [&](int e) { return values[e]; });
  });
}

}  // namespace

void convert_moment(const MomentJob& job, Stream stream) {
  const optim::MomentEntry& moment = job.moment;
  const LaunchShape shape{.blocks = ceil_div(job.count, optim::cuda_chunk_size),
                          .threads = block_threads};
  if (!job.encodes) {
    launch("decode moment", decode, shape, stream, job);
    return;
  }
  if (moment.has_wide_scales() && moment.scale_count > 0) {
    fill_zero_async(moment.scales, moment.scale_count * std::int64_t{sizeof(float)}, stream);
    launch("moment maxima", measure, shape, stream, job);
    launch("moment scales", set_wide_scales,
           {.blocks = ceil_div(moment.scale_count, block_threads), .threads = block_threads},
           stream, moment);
  }
  launch("encode moment", encode, shape, stream, job);
}

}  // namespace pumice::PUMICE_TARGET
