// A stable radix sort and a prefix sum over the whole device. Each block owns a run of whole tiles.
// One kernel counts each run, and the next starts from the counts of the runs before its own.
// Blocks are few enough for each to add those up itself, so none waits for another.
#include <bit>
#include <utility>

#include "sparse/maps/kernels.h"
#include "sparse/threads_cuda.h"

namespace pumice::PUMICE_TARGET {
namespace {

constexpr int digits = SortSpace::digits;
constexpr int tile_length = SortSpace::tile_length;
constexpr int warps = block_threads / warp_size;
constexpr int keys_a_thread = tile_length / block_threads;
static_assert(digits == block_threads && SortSpace::most_blocks <= block_threads);

struct Runs {
  std::int64_t count;
  std::int64_t length;

  Runs(std::int64_t elements, Device device) : count(elements) {
    const std::int64_t blocks =
        smaller(std::int64_t{2} * multiprocessor_count(device), SortSpace::most_blocks);
    length = round_up(ceil_div(count, blocks), tile_length);
  }
  [[nodiscard]] LaunchShape shape(std::int64_t shared_words) const {
    return {.blocks = ceil_div(count, length),
            .threads = block_threads,
            .shared_bytes = shared_words * size_of(DType::int32)};
  }
  [[nodiscard]] PUMICE_DEVICE_INLINE std::int64_t begin() const { return blockIdx.x * length; }
  [[nodiscard]] PUMICE_DEVICE_INLINE std::int64_t end() const {
    return smaller(count, begin() + length);
  }
};

PUMICE_DEVICE_INLINE int digit_of(std::int64_t key, int shift) {
  return static_cast<int>(key >> shift) & (digits - 1);
}

__global__ void count_digits(const std::int64_t* keys, Runs runs, int shift, std::int32_t* counts) {
  auto* const own = shared_memory<std::int32_t>();
  own[threadIdx.x] = 0;
  block_barrier();
  for (std::int64_t i = runs.begin() + threadIdx.x; i < runs.end(); i += block_threads) {
    atomic_add(own + digit_of(keys[i], shift), 1);
  }
  block_barrier();
  counts[(blockIdx.x * digits) + threadIdx.x] = own[threadIdx.x];
}

// Where this block's first key with this thread's digit goes.
PUMICE_DEVICE_INLINE std::int32_t first_place(const std::int32_t* counts, std::int32_t* scratch) {
  std::int32_t earlier = 0;
  std::int32_t all = 0;
  for (unsigned block = 0; block < gridDim.x; ++block) {
    const std::int32_t count = counts[(block * digits) + threadIdx.x];
    earlier += block < blockIdx.x ? count : 0;
    all += count;
  }
  return block_prefix_sum(all, scratch).before + earlier;
}

// How many keys with this digit the warp has met, in earlier calls or in lower lanes.
PUMICE_DEVICE_INLINE std::int32_t rank_in_warp(bool present, int digit, std::int32_t* met) {
  const std::uint32_t peers = warp_match(present ? digit : -1);
  const int leader = lowest_set_bit(peers);
  std::int32_t before = 0;
  if (present && lane_index() == leader) {
    before = met[digit];
    met[digit] = before + popcount(peers);
  }
  warp_barrier();
  return shuffle(before, leader) + popcount(peers & ((1U << lane_index()) - 1));
}

// Each warp ranks consecutive keys of a tile, and the ranks become places digit by digit.
__global__ void __launch_bounds__(block_threads)
    move_keys(KeyedRows from, KeyedRows to, Runs runs, int shift, const std::int32_t* counts) {
  auto* const places = shared_memory<std::int32_t>();  // [warps, digits]
  std::int32_t* const own = places + (std::int64_t{warp_index()} * digits);
  std::int32_t next_place = first_place(counts, places);
  const std::int64_t end = runs.end();

  for (std::int64_t tile = runs.begin(); tile < end; tile += tile_length) {
    const std::int64_t first = tile + (std::int64_t{warp_index()} * warp_size * keys_a_thread);
    const auto at = [&](int k) { return first + (std::int64_t{k} * warp_size) + lane_index(); };
    std::int64_t keys[keys_a_thread];
    std::int32_t rows[keys_a_thread];
    std::int32_t ranks[keys_a_thread] = {};
    PUMICE_UNROLL
    for (int k = 0; k < keys_a_thread; ++k) {
      keys[k] = at(k) < end ? from.keys[at(k)] : 0;
      rows[k] = at(k) < end && from.rows != nullptr ? from.rows[at(k)] : 0;
    }
    for (int digit = lane_index(); digit < digits; digit += warp_size) own[digit] = 0;
    warp_barrier();
    PUMICE_UNROLL
    for (int k = 0; k < keys_a_thread; ++k) {
      const bool any_present = at(k) - lane_index() < end;
      if (any_present) ranks[k] = rank_in_warp(at(k) < end, digit_of(keys[k], shift), own);
    }
    block_barrier();
    PUMICE_UNROLL
    for (int warp = 0; warp < warps; ++warp) {
      const std::int32_t met = places[(warp * digits) + threadIdx.x];
      places[(warp * digits) + threadIdx.x] = next_place;
      next_place += met;
    }
    block_barrier();
    PUMICE_UNROLL
    for (int k = 0; k < keys_a_thread; ++k) {
      if (at(k) >= end) continue;
      const std::int32_t place = own[digit_of(keys[k], shift)] + ranks[k];
      to.keys[place] = keys[k];
      if (from.rows != nullptr) to.rows[place] = rows[k];
    }
    warp_barrier();
  }
}

__global__ void copy_keys(KeyedRows from, KeyedRows to, std::int64_t count) {
  const std::int64_t i = thread_number();
  if (i >= count) return;
  to.keys[i] = from.keys[i];
  if (from.rows != nullptr) to.rows[i] = from.rows[i];
}

__global__ void sum_runs(const std::int32_t* values, Runs runs, std::int32_t* sums) {
  std::int32_t sum = 0;
  for (std::int64_t i = runs.begin() + threadIdx.x; i < runs.end(); i += block_threads) {
    sum += values[i];
  }
  sum = block_sum(sum, shared_memory<std::int32_t>());
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

__global__ void scan_runs(std::int32_t* values, Runs runs, const std::int32_t* sums,
                          std::int32_t* total) {
  auto* const scratch = shared_memory<std::int32_t>();
  std::int32_t before = block_sum(threadIdx.x < blockIdx.x ? sums[threadIdx.x] : 0, scratch);
  for (std::int64_t first = runs.begin(); first < runs.end(); first += block_threads) {
    const std::int64_t i = first + threadIdx.x;
    const PrefixSum sum = block_prefix_sum(i < runs.end() ? values[i] : 0, scratch);
    if (i < runs.end()) values[i] = before + sum.before;
    before += sum.total;
  }
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) *total = before;
}

}  // namespace

void sort_keys(KeyedRows items, const SortSpace& space, std::int64_t count, std::int64_t largest,
               Stream stream) {
  if (count < 2 || largest < 1) return;
  const Runs runs(count, stream.device);
  const auto bits = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(largest)));
  KeyedRows from = items;
  KeyedRows to = space.spare;
  for (int shift = 0; shift < bits; shift += SortSpace::digit_bits) {
    launch("count_digits", count_digits, runs.shape(digits), stream, from.keys, runs, shift,
           space.counts);
    launch("move_keys", move_keys, runs.shape(std::int64_t{warps} * digits), stream, from, to, runs,
           shift, space.counts);
    std::swap(from, to);
  }
  if (from.keys == items.keys) return;
  launch("copy_keys", copy_keys, one_thread_each(count), stream, from, items, count);
}

void prefix_sums(std::int32_t* values, std::int64_t count, std::int32_t* total, Scratch& scratch,
                 Stream stream) {
  if (count == 0) {
    fill_zero_async(total, sizeof *total, stream);
    return;
  }
  const Runs runs(count, stream.device);
  auto* const sums = scratch.take<std::int32_t>(runs.shape(warps).blocks);
  launch("sum_runs", sum_runs, runs.shape(warps), stream, values, runs, sums);
  launch("scan_runs", scan_runs, runs.shape(warps), stream, values, runs, sums, total);
}

}  // namespace pumice::PUMICE_TARGET
