#include "core/parallel.h"
#include "optim/engine/gradients.h"
#include "optim/engine/tile_cpu.h"

namespace pumice::PUMICE_TARGET {
namespace {

using optim::tile_size;

// Calls `visit(format, access)` for each tile of a plain gradient's chunk.
template <class Visit>
void for_each_stored_tile(const optim::GradientJob& job, std::int64_t chunk, Visit visit) {
  const optim::GradientEntry& entry = job.list.entries[job.list.owner_of(chunk)];
  TileBuffer buffer;
  with_format(entry.gradient.dtype, [&]<class Format>(Format format) {
    for_each_tile(range_of(entry, chunk), [&](TileSpan span) {
      visit(format, buffer.access<Format>(entry.gradient, job.list.layouts, span));
    });
  });
}

// Summing by tile keeps the chains short, for accuracy as for speed.
template <bool shrunk, class Format>
PUMICE_INLINE Floats tile_squares(const typename Format::Storage* stored) {
  Floats sums[4]{};
  for (int i = 0; i < tile_size; i += 4 * lanes) {
    prefetch<4 * lanes>(stored + i);
    PUMICE_UNROLL
    for (int k = 0; k < 4; ++k) {
      const int at = i + (k * lanes);
      Floats x = Format::load(stored + at);
      if constexpr (shrunk) x *= optim::overflow_gain;
      sums[k] = fma(x, x, sums[k]);
    }
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

template <bool shrunk>
float sum_in_floats(const optim::GradientJob& job, std::int64_t chunk) {
  const optim::GradientEntry& entry = job.list.entries[job.list.owner_of(chunk)];
  Floats total{};
  if (entry.gradient.encoding == optim::Encoding::plain) {
    for_each_stored_tile(job, chunk, [&]<class Format>(Format, const auto& tile) {
      total += tile_squares<shrunk, Format>(tile.read());
    });
  } else {
    TileBuffer buffer;
    for_each_tile(range_of(entry, chunk), [&](TileSpan span) {
      total += tile_squares<shrunk, Float32>(buffer.read(entry.gradient, job.list.layouts, span));
    });
  }
  return reduce_sum(total);
}

double sum_chunk(const optim::GradientJob& job, std::int64_t chunk) {
  const float sum = sum_in_floats<false>(job, chunk);
  if (magnitude_bits(sum) != infinity_bits) return sum;
  constexpr double gain = optim::overflow_gain;
  return sum_in_floats<true>(job, chunk) / (gain * gain);
}

}  // namespace

void sum_squares(const optim::GradientJob& job, double* sums, Stream /*stream*/) {
  parallel_tasks(job.list.chunk_count,
                 [&](std::int64_t chunk) { job.chunk_sums[chunk] = sum_chunk(job, chunk); });
  for (int index = 0; index < job.list.entry_count; ++index) {
    sums[index] = 0;
    const std::int64_t end = job.list.end_chunk_of(index);
    for (std::int64_t chunk = job.list.entries[index].first_chunk; chunk < end; ++chunk) {
      sums[index] += job.chunk_sums[chunk];
    }
    sums[index] = job.list.entries[index].with_scale(sums[index]);
  }
}

void scale_gradients(const optim::GradientJob& job, const float* factor, Stream /*stream*/) {
  const float gain = *factor;
  if (gain == 1) return;
  parallel_tasks(job.list.chunk_count, [&](std::int64_t chunk) {
    for_each_stored_tile(job, chunk, [gain]<class Format>(Format, const auto& tile) {
      auto* stored = tile.read();
      for (int i = 0; i < tile_size; i += lanes) {
        Format::store(stored + i, Format::load(stored + i) * gain);
      }
      tile.write_back();
    });
  });
}

}  // namespace pumice::PUMICE_TARGET
