#include "optim/engine/codec_tile_cpu.h"
#include "optim/engine/packing.h"
#include "optim/engine/remainder_cpu.h"

namespace pumice::PUMICE_TARGET {
namespace {

using optim::tile_size;

void pack(const optim::PackJob& job, TileSpan span) {
  TileBuffer buffer;
  const float* gradient = buffer.read(job.gradient, &job.layout, span);
  float& scale = job.packed.scales[span.index()];
  CodeTile<Tapered> codes(job.packed.values, span);
  alignas(64) float sums[tile_size];
  if (job.adds) decode_tile(Tapered{}, codes.read(), scale, sums);
  Ints largest{};
#pragma GCC unroll 4
  for (int i = 0; i < tile_size; i += lanes) {
    const Floats sum = job.adds ? load(sums + i) + load(gradient + i) : load(gradient + i);
    store(sums + i, sum);
    largest = max(largest, magnitude_bits(sum));
  }
  const std::int32_t top = reduce_max(largest);
  if (top < infinity_bits) {
    scale = Tapered::scale_for(from_bits(as_unsigned(top)));
    encode_tile(Tapered{}, sums, Tapered::inverse_of(scale), TileNoise(job.noise_key, span.index()),
                codes.elements());
  } else {
    scale = NAN;
    memset(codes.elements(), 0, tile_size);
  }
  codes.write_back();
}

struct ToNearest {
  static PUMICE_INLINE UInts next() { return broadcast<UInts>(sign_bit); }
};

void split(const optim::RemainderJob& job, TileSpan span) {
  alignas(64) float padded[tile_size];
  TileBuffer buffer;
  const auto narrow = buffer.access<BFloat16>(job.weight, &job.layout, span);
  split_tile(job.weight.dtype, TileAccess(job.values, nullptr, span, padded).read(), ToNearest{},
             narrow.elements(), job.remainders, span);
  narrow.write_back();
}

void join(const optim::RemainderJob& job, TileSpan span) {
  TileBuffer buffer;
  float* weights = buffer.read(job.weight, &job.layout, span);
  join_tile(job.weight.dtype, job.remainders, span, weights);
  memcpy(job.values + span.first, weights, span.count * sizeof(float));
}

}  // namespace

void pack_tiles(const optim::PackJob& job, Stream /*stream*/) {
  for_each_tile_in_parallel(job, pack);
}

void convert_weight(const optim::RemainderJob& job, Stream /*stream*/) {
  for_each_tile_in_parallel(job, job.splits ? split : join);
}

}  // namespace pumice::PUMICE_TARGET
