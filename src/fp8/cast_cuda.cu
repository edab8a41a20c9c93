#include <initializer_list>

#include "fp8/tile_cuda.h"

namespace pumice::PUMICE_TARGET {
namespace {

// For transposing, and for scales by column. A thread's groups then share their columns.
constexpr int square_rows = 64;
constexpr int square_columns = tile_elements / square_rows;

PUMICE_DEVICE_INLINE void load_input(const CastJob& job, const TilePlace& place, ThreadValues& x) {
  load_tile(job.input, job.input.data, place, x);
  if (job.input_scale == nullptr) return;
  const float scale = *job.input_scale;
  PUMICE_UNROLL
  for (Group& group : x) {
    PUMICE_UNROLL
    for (float& value : group) value *= scale;
  }
}

PUMICE_DEVICE_INLINE std::int32_t largest_in(const Group& group) {
  std::int32_t largest = 0;
  PUMICE_UNROLL
  for (const float value : group) largest = max(largest, magnitude_bits(value));
  return largest;
}

// `scratch` has an element for each warp.
PUMICE_DEVICE_INLINE void measure_tensor(const CastJob& job, const ThreadValues& x,
                                         std::int32_t* scratch) {
  std::int32_t largest = 0;
  PUMICE_UNROLL
  for (const Group& group : x) largest = max(largest, largest_in(group));
  largest = warp_max(largest);
  if (lane_index() == 0) scratch[warp_index()] = largest;
  block_barrier();
  if (threadIdx.x != 0) return;
  PUMICE_UNROLL
  for (int warp = 1; warp < tile_threads / warp_size; ++warp) largest = max(largest, scratch[warp]);
  atomic_max(job.amax_bits, largest);
}

// A tile's row holds a whole number of warps.
PUMICE_DEVICE_INLINE void measure_rows(const CastJob& job, const TilePlace& place,
                                       const ThreadValues& x) {
  PUMICE_UNROLL
  for (int step = 0; step < tile_steps; ++step) {
    const std::int32_t largest = warp_max(largest_in(x[step]));
    if (lane_index() == 0 && place.count(step) > 0) {
      atomic_max(job.amax_bits + place.tile.row + place.row(step), largest);
    }
  }
}

PUMICE_DEVICE_INLINE void measure_columns(const CastJob& job, const TilePlace& place,
                                          const ThreadValues& x, std::int32_t* scratch) {
  const int column = static_cast<int>(threadIdx.x);
  if (column < square_columns) scratch[column] = 0;
  block_barrier();
  PUMICE_UNROLL
  for (int i = 0; i < group_size; ++i) {
    std::int32_t largest = 0;
    PUMICE_UNROLL
    for (const Group& group : x) largest = max(largest, magnitude_bits(group[i]));
    atomic_max(scratch + place.column(0) + i, largest);
  }
  block_barrier();
  if (column < place.tile.columns) {
    atomic_max(job.amax_bits + place.tile.column + column, scratch[column]);
  }
}

// Only the device knows whether the history is full, so this is launched even then.
__global__ void __launch_bounds__(tile_threads)
    measure_kernel(__grid_constant__ GridConstant<CastJob> job, CastGrid grid) {
  if (delayed_amax_bits(job) != 0) return;
  const TilePlace place(job.input, grid);
  ThreadValues x = {};
  load_input(job, place, x);
  if (job.scaling == Scaling::tensor) {
    measure_tensor(job, x, shared_memory<std::int32_t>());
  } else if (job.scaling == Scaling::row) {
    measure_rows(job, place, x);
  } else {
    measure_columns(job, place, x, shared_memory<std::int32_t>());
  }
}

template <class Format>
PUMICE_DEVICE_INLINE float scale_at(const CastJob& job, std::int64_t index) {
  return Format::scale_for(from_bits(as_unsigned(job.amax_bits[index])));
}

// The columns' amaxes were measured, so no product overflows.
template <class Format>
PUMICE_DEVICE_INLINE void scale_columns(const CastJob& job, const TilePlace& place,
                                        ThreadValues& x) {
  PUMICE_UNROLL
  for (int i = 0; i < group_size; ++i) {
    if (place.column(0) + i >= place.tile.columns) continue;
    const std::int64_t column = place.tile.column + place.column(0) + i;
    const float scale = scale_at<Format>(job, column);
    if (place.tile.row + place.row(0) == 0) job.scale[column] = scale;
    PUMICE_UNROLL
    for (Group& group : x) group[i] *= inverse_of_power(scale);
  }
}

// Groups change places with every eighth row, which spreads a column over the banks.
PUMICE_DEVICE_INLINE int shared_position(int row, int column) {
  return (row * square_columns) + (column ^ (row & -group_size));
}

template <class Storage>
PUMICE_DEVICE_INLINE void store_transposed(const CastJob& job, const CastTile& tile,
                                           const Storage* codes, bool packed) {
  constexpr int groups_down = square_rows / group_size;
  const int row = static_cast<int>(threadIdx.x % groups_down) * group_size;
  PUMICE_UNROLL
  for (int step = 0; step < tile_steps; ++step) {
    const int column = ((step * tile_threads) + static_cast<int>(threadIdx.x)) / groups_down;
    if (column >= tile.columns) break;
    Storage values[group_size];
    PUMICE_UNROLL
    for (int i = 0; i < group_size; ++i) values[i] = codes[shared_position(row + i, column)];
    store_group(job.transposed, ((tile.column + column) * job.input.rows) + tile.row + row, values,
                tile.rows - row, packed);
  }
}

template <class Format>
__global__ void __launch_bounds__(tile_threads)
    cast_kernel(__grid_constant__ GridConstant<CastJob> job, CastGrid grid, bool packs_transposed) {
  using Storage = Format::Storage;
  const TilePlace place(job.input, grid);
  ThreadValues x = {};
  load_input(job, place, x);
  auto* const scratch = shared_memory<std::int32_t>();
  auto* const shared_codes = reinterpret_cast<Storage*>(scratch + warp_size);

  float scale = 1;
  if (job.scaling == Scaling::tensor) {
    const std::int32_t delayed_bits = delayed_amax_bits(job);
    if (delayed_bits != 0) measure_tensor(job, x, scratch);
    scale = delayed_bits == 0 ? scale_at<Format>(job, 0)
                              : Format::scale_for(from_bits(as_unsigned(delayed_bits)));
    if (blockIdx.x == 0 && threadIdx.x == 0) *job.scale = scale;
  } else if (job.scaling == Scaling::column) {
    scale_columns<Format>(job, place, x);
  }

  PUMICE_UNROLL
  for (int step = 0; step < tile_steps; ++step) {
    if (job.scaling == Scaling::row && place.row(step) < place.tile.rows) {
      const std::int64_t row = place.tile.row + place.row(step);
      scale = scale_at<Format>(job, row);
      if (place.tile.column + place.column(step) == 0) job.scale[row] = scale;
    }
    const float inverse = inverse_of_power(scale);
    Storage codes[group_size] = {};
    if (job.payload != nullptr || job.transposed != nullptr) {
      PUMICE_UNROLL
      for (int i = 0; i < group_size; ++i) codes[i] = Format::write(x[step][i], inverse);
    }
    if (job.payload != nullptr) {
      store_group(job.payload, place.position(step), codes, place.count(step), place.packed);
    }
    if (job.transposed != nullptr) {
      store_group(shared_codes, shared_position(place.row(step), place.column(step)), codes,
                  group_size, true);
    }
    if (job.rounded != nullptr) {
      PUMICE_UNROLL
      for (float& value : x[step]) value = Format::rounded(value, inverse) * scale;
      store_floats(job.rounded, job.rounded_dtype, place, step, x[step]);
    }
  }
  if (job.transposed == nullptr) return;
  block_barrier();
  store_transposed(job, place.tile, shared_codes, packs_transposed);
}

// Plain decoding has its own copy, which needs half the registers.
template <bool one_term>
__global__ void __launch_bounds__(tile_threads)
    sum_kernel(__grid_constant__ GridConstant<SumJob> job, CastGrid grid) {
  const TilePlace place(job.first, grid);
  ThreadValues sum = {};
  ThreadValues x = {};
  PUMICE_NO_UNROLL
  for (std::int64_t term = 0; term < (one_term ? 1 : job.terms); ++term) {
    load_tile(job.first, static_cast<const char*>(job.first.data) + (term * job.term_bytes), place,
              x);
    const float* const scales = job.scales + (term * job.first.rows) + place.tile.row;
    PUMICE_UNROLL
    for (int step = 0; step < tile_steps; ++step) {
      const float scale = scales[min(place.row(step), place.tile.rows - 1)];
      PUMICE_UNROLL
      for (int i = 0; i < group_size; ++i) {
        const float value = x[step][i] * scale;
        sum[step][i] = term == 0 ? value : sum[step][i] + value;
      }
    }
  }
  PUMICE_UNROLL
  for (int step = 0; step < tile_steps; ++step) {
    PUMICE_UNROLL
    for (float& value : sum[step]) value *= job.factor;
    store_floats(job.output, job.dtype, place, step, sum[step]);
  }
}

// A window has some dozens of entries, which one thread shifts within the time of a launch.
__global__ void record_kernel(float* history, std::int64_t window, const float* amax) {
  if (threadIdx.x == 0) push_amax(history, window, *amax);
}

bool starts_pack(const void* data) { return reinterpret_cast<std::uintptr_t>(data) % 16 == 0; }

// Tiles are square, or as wide as the rows and at least a warp's groups.
CastGrid grid_for(const EncodedMatrix& matrix, bool square,
                  std::initializer_list<const void*> outputs) {
  int columns = square ? square_columns : warp_size * group_size;
  while (!square && columns < smaller(matrix.width, tile_elements)) columns *= 2;
  CastGrid grid{.tiling = {tile_elements / columns, columns}};
  while (group_size << grid.log_groups < columns) ++grid.log_groups;
  grid.across = static_cast<std::uint32_t>(grid.tiling.across(matrix));
  grid.aligned = matrix.strides.rank == 0 && starts_pack(matrix.data) &&
                 (matrix.rows == 1 || matrix.width % group_size == 0);
  for (const void* output : outputs) grid.aligned = grid.aligned && starts_pack(output);
  return grid;
}

LaunchShape shape_for(const EncodedMatrix& matrix, const CastGrid& grid, std::int64_t shared) {
  return {.blocks = grid.tiling.count(matrix), .threads = tile_threads, .shared_bytes = shared};
}

}  // namespace

void run_cast(const CastJob& job, Stream stream) {
  constexpr std::int64_t word = sizeof(std::int32_t);
  if (job.scales == 0) return;
  const bool by_column = job.scaling == Scaling::column;
  if (job.measures) {
    fill_zero_async(job.amax_bits, job.scales * word, stream);
    const CastGrid grid = grid_for(job.input, by_column, {});
    launch("amax", measure_kernel, shape_for(job.input, grid, square_columns * word), stream, job,
           grid);
  }
  if (job.scale == nullptr) return;
  const bool transposes = job.transposed != nullptr;
  const CastGrid grid = grid_for(job.input, by_column || transposes, {job.payload, job.rounded});
  const std::int64_t codes = transposes ? tile_elements * bytes_of(encoding_of(job.format)) : 0;
  const LaunchShape shape = shape_for(job.input, grid, (warp_size * word) + codes);
  const bool packs_transposed = starts_pack(job.transposed) && job.input.rows % group_size == 0;
  auto* kernel = job.format == ScaledFormat::e4m3 ? &cast_kernel<E4M3> : &cast_kernel<E5M2>;
  if (job.format == ScaledFormat::float16) kernel = &cast_kernel<ScaledFloat16>;
  launch("quantize", kernel, shape, stream, job, grid, packs_transposed);
}

void run_sum(const SumJob& job, Stream stream) {
  CastGrid grid = grid_for(job.first, false, {job.output});
  const int group_bytes = group_size * bytes_of(job.first.encoding);
  if (job.terms > 1 && job.term_bytes % group_bytes != 0) grid.aligned = false;
  auto* const kernel = job.terms == 1 ? &sum_kernel<true> : &sum_kernel<false>;
  launch("dequantize", kernel, shape_for(job.first, grid, 0), stream, job, grid);
}

void run_record(float* history, std::int64_t window, const float* amax, Stream stream) {
  launch("record_amax", record_kernel, {}, stream, history, window, amax);
}

}  // namespace pumice::PUMICE_TARGET
