// The CPU's loops for scaled_weight.h.
#pragma once

#include "core/parallel.h"
#include "formats/scaled_code.h"
#include "optim/engine/codec_tile_cpu.h"
#include "optim/engine/scaled_weight.h"

namespace pumice::PUMICE_TARGET {

template <bool only_finite>
std::int32_t largest_bits(const float* tile) {
  Ints largest{};
#pragma GCC unroll 4
  for (int i = 0; i < optim::tile_size; i += lanes) {
    const Floats x = load(tile + i);
    largest = max(largest, only_finite ? finite_magnitude_bits(x) : magnitude_bits(x));
  }
  return reduce_max(largest);
}

// The compiler vectorizes this with 16-bit lanes.
inline float largest_finite(const std::uint16_t* halves) {
  std::int16_t largest = 0;
  for (int i = 0; i < optim::tile_size; ++i) {
    const auto bits = static_cast<std::int16_t>(halves[i] & 0x7FFF);
    const std::int16_t finite = bits < 0x7C00 ? bits : std::int16_t{0};
    largest = finite > largest ? finite : largest;
  }
  return Float16::decode(largest);
}

// Returns the largest finite magnitude as it was stored.
inline float encode_weight_tile(const ScaledWeight& scaled, TileSpan span, const float* weights,
                                TileNoise tile_noise, std::uint16_t* out) {
  const std::int32_t top = largest_bits<false>(weights);
  const bool finite = top < infinity_bits;
  const float largest = from_bits(as_unsigned(finite ? top : largest_bits<true>(weights)));
  const float scale = scaled.tile_scale(span.index()) = scaled.scale_for(largest);
  if (finite && scale >= Float16Code::smallest_scale) {
    // Given the noise's high bits, this rounds as the loop below does, in fewer operations.
    encode_tile<19>(Float16Code{.keeps_positive = false}, weights, Float16Code::inverse_of(scale),
                    tile_noise, out);
  } else {
    NoiseStream noise(tile_noise);
    for (int i = 0; i < optim::tile_size; i += lanes) {
      const Floats value = load(weights + i) * inverse_of_power(scale);
      Float16::store_exact(out + i, Float16::stochastic(value, noise.next()));
    }
  }
  return largest_finite(out) * scale;
}

inline void settle_chunk(const optim::StepJob& job, const optim::ParameterEntry& entry,
                         const ScaledWeight& scaled, std::int64_t chunk) {
  const float final_scale = scaled.final_scale();
  TileBuffer buffer;
  for_each_tile(range_of(entry, chunk), [&](TileSpan span) {
    const float scale = scaled.tile_scale(span.index());
    if (scale == final_scale) return;
    const auto tile = buffer.access<Float16>(entry.weight, job.list.layouts, span);
    std::uint16_t* stored = tile.read();
    for (int i = 0; i < optim::tile_size; i += lanes) {
      Float16::store(stored + i,
                     ScaledWeight::settled(Float16::load(stored + i), scale, final_scale));
    }
    tile.write_back();
  });
}

inline void settle_weight(const optim::StepJob& job, int index) {
  const optim::ParameterEntry& entry = job.list.entries[index];
  if (entry.weight_scale == nullptr || job.factors[index].skipped) return;
  const ScaledWeight scaled(job, entry, job.factors[index]);
  scaled.publish(entry);
  if (scaled.is_settled()) return;
  parallel_tasks(job.list.end_chunk_of(index) - entry.first_chunk, [&](std::int64_t chunk) {
    settle_chunk(job, entry, scaled, entry.first_chunk + chunk);
  });
}

}  // namespace pumice::PUMICE_TARGET
