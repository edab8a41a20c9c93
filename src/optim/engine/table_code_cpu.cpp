#include "formats/table.h"
#include "optim/engine/table_code.h"
#include "optim/engine/tile_cpu.h"

namespace pumice::PUMICE_TARGET {
namespace {

using optim::TableJob;
using optim::tile_size;

// The padding of the last tile takes the last scale.
PUMICE_INLINE float& scale_at(const TableJob& job, TileSpan span, int offset) {
  return job.scales[smaller((span.first + offset) >> job.block_shift, job.scale_count - 1)];
}

void decode(const TableJob& job, TileSpan span) {
  TileBuffer buffer;
  std::uint8_t padded[tile_size];
  const std::uint8_t* codes = TileAccess<std::uint8_t>(job.codes, nullptr, span, padded).read();
  with_format(job.values.dtype, [&]<class Format>(Format) {
    const auto out = buffer.access<Format>(job.values, nullptr, span);
    for (int i = 0; i < tile_size; i += lanes) {
      Format::store(out.elements() + i,
                    gather(job.table, load_widened(codes + i)) * scale_at(job, span, i));
    }
    out.write_back();
  });
}

void measure(const TableJob& job, TileSpan span) {
  TileBuffer buffer;
  const float* values = buffer.read(job.values, nullptr, span);
  const int run = static_cast<int>(smaller(tile_size, std::int64_t{1} << job.block_shift));
  for (int begin = 0; begin < span.count; begin += run) {
    Ints largest{};
    for (int i = begin; i < begin + run; i += lanes) {
      largest = max(largest, magnitude_bits(load(values + i)));
    }
    raise_to(scale_at(job, span, begin), reduce_max(largest));
  }
}

void encode(const TableJob& job, TileSpan span) {
  TileBuffer buffer;
  std::uint8_t padded[tile_size];
  const float* values = buffer.read(job.values, nullptr, span);
  const TileAccess<std::uint8_t> out(job.codes, nullptr, span, padded);
  for (int i = 0; i < tile_size; i += 4 * lanes) {
    Ints codes[4];
    for (int k = 0; k < 4; ++k) {
      const int at = i + (k * lanes);
      codes[k] = nearest_level(job.table, load(values + at), scale_at(job, span, at));
    }
    store_narrowed(out.elements() + i, codes);
  }
  out.write_back();
}

}  // namespace

void table_task(const TableJob& job, Stream /*stream*/) {
  if (job.task == optim::TableTask::measure_and_encode) {
    memset(job.scales, 0, job.scale_count * sizeof(float));
    for_each_tile_in_parallel(job, measure);
  }
  for_each_tile_in_parallel(job, job.task == optim::TableTask::decode ? decode : encode);
}

}  // namespace pumice::PUMICE_TARGET
