#include "optim/engine/codec_tile_cpu.h"
#include "optim/engine/moment.h"

namespace pumice::PUMICE_TARGET {
namespace {

using optim::MomentJob;
using optim::tile_size;

void decode(const MomentJob& job, TileSpan span) {
  alignas(64) float decoded[tile_size];
  const float* values = decoded;
  if (job.moment.is_coded()) {
    read_coded_tile(job.moment, span, job.moment.scale_of(span.index()), decoded);
  } else {
    values = TileAccess(job.moment.values, nullptr, span, decoded).read();
  }
  TileBuffer buffer;
  with_format(job.values.dtype, [&]<class Format>(Format) {
    const auto out = buffer.access<Format>(job.values, nullptr, span);
    for (int i = 0; i < tile_size; i += lanes) Format::store(out.elements() + i, load(values + i));
    out.write_back();
  });
}

// Reads the tile's finite values, and returns the bits of their largest magnitude.
std::int32_t read_finite(const MomentJob& job, TileSpan span, float* out) {
  TileBuffer buffer;
  const float* values = buffer.read(job.values, nullptr, span);
  Ints largest{};
  for (int i = 0; i < tile_size; i += lanes) {
    Floats value = load(values + i);
    reset_if_not_finite(&value, 1);
    store(out + i, value);
    largest = max(largest, magnitude_bits(value));
  }
  return reduce_max(largest);
}

void measure(const MomentJob& job, TileSpan span) {
  alignas(64) float values[tile_size];
  raise_to(job.moment.scale_of(span.index()), read_finite(job, span, values));
}

void encode(const MomentJob& job, TileSpan span) {
  alignas(64) float values[tile_size];
  const std::int32_t largest = read_finite(job, span, values);
  write_coded_tile(job.moment, span, values, largest, {.noise = {job.noise_key, span.index()}});
}

void copy(const MomentJob& job, TileSpan span) {
  TileBuffer buffer;
  memcpy(static_cast<float*>(job.moment.values) + span.first,
         buffer.read(job.values, nullptr, span), span.count * sizeof(float));
}

}  // namespace

void convert_moment(const MomentJob& job, Stream /*stream*/) {
  const optim::MomentEntry& moment = job.moment;
  if (!job.encodes) {
    for_each_tile_in_parallel(job, decode);
    return;
  }
  if (moment.has_wide_scales()) {
    for (std::int64_t i = 0; i < moment.scale_count; ++i) moment.scales[i] = 0;
    for_each_tile_in_parallel(job, measure);
    for (std::int64_t i = 0; i < moment.scale_count; ++i) {
      moment.scales[i] = wide_scale_for(moment.scales[i]);
    }
  }
  for_each_tile_in_parallel(job, moment.is_coded() ? encode : copy);
}

}  // namespace pumice::PUMICE_TARGET
