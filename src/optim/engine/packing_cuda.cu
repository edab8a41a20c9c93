#include "optim/engine/codec_tile_cuda.h"
#include "optim/engine/packing.h"
#include "optim/engine/remainder_cuda.h"

namespace pumice::PUMICE_TARGET {
namespace {

__global__ void pack(__grid_constant__ GridConstant<optim::PackJob> job) {
  for_each_tile(job, [&](TileSpan span) {
    float sums[lane_elements];
    to_floats(load_operand(job.gradient, &job.layout, span), job.gradient.dtype, sums);
    float& kept = job.packed.scales[span.index()];
    if (job.adds) {
      const RawElements codes = load_moment(job.packed, span);
      const float old_scale = kept;
      PUMICE_UNROLL
      for (int e = 0; e < lane_elements; ++e) {
        sums[e] += Tapered::decode<float>(codes.get<std::int8_t>(e), old_scale);
      }
    }
    std::int32_t largest = 0;
    PUMICE_UNROLL
    for (const float sum : sums) largest = max(largest, magnitude_bits(sum));
    largest = warp_max(largest);
    const bool finite = largest < infinity_bits;
    const float scale = finite ? Tapered::scale_for(from_bits(as_unsigned(largest))) : NAN;
    warp_barrier();
    if (lane_index() == 0) kept = scale;
    const float inverse = Tapered::inverse_of(scale);
    const TileNoise noise(job.noise_key, span.index());
    RawElements codes;
    PUMICE_UNROLL
    for (int e = 0; e < lane_elements; ++e) {
      const std::uint32_t bits = noise_of<Tapered::noise_period>(noise, e);
      codes.set(e, static_cast<std::int8_t>(finite ? Tapered::encode(sums[e], inverse, bits) : 0));
    }
    codes.store<1>(job.packed.values, nullptr, span);
  });
}

__global__ void convert(__grid_constant__ GridConstant<optim::RemainderJob> job) {
  const optim::Operand values{.data = job.values, .layout = -1, .dtype = DType::float32};
  const optim::Operand from = job.splits ? values : job.weight;
  const optim::Operand to = job.splits ? job.weight : values;
  for_each_tile(job, [&](TileSpan span) {
    float weights[lane_elements];
    to_floats(load_operand(from, &job.layout, span), from.dtype, weights);
    if (job.splits) {
      split_tile(job.weight.dtype, weights, [](int) { return sign_bit; }, job.remainders, span);
    } else {
      join_tile(job.weight.dtype, job.remainders, span, weights);
    }
    store_operand(to, &job.layout, span, [&](auto, int e) { return weights[e]; });
  });
}

LaunchShape shape_for(std::int64_t count) {
  return {.blocks = ceil_div(count, optim::cuda_chunk_size), .threads = block_threads};
}

}  // namespace

void pack_tiles(const optim::PackJob& job, Stream stream) {
  launch("pack gradient", pack, shape_for(job.count), stream, job);
}

void convert_weight(const optim::RemainderJob& job, Stream stream) {
  launch("convert weight", convert, shape_for(job.count), stream, job);
}

}  // namespace pumice::PUMICE_TARGET
