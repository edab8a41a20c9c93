// Barriers, shuffles and reductions. All 32 lanes of a warp, or all threads of a block, must reach
// the same call. All get the same result, which is summed in a fixed order.
#pragma once

#include "simd/lane.h"
#include "simt/language.h"

namespace pumice::PUMICE_TARGET {

#ifdef __CUDACC__
constexpr unsigned all_lanes = 0xFFFFFFFFU;
#endif

PUMICE_DEVICE_INLINE void block_barrier([[maybe_unused]] CallSite site = CallSite::here()) {
#ifdef __CUDACC__
  __syncthreads();
#else
  executor::wait_for_block(site);
#endif
}

// Lanes do not run in step: what one writes, another may read only after this.
PUMICE_DEVICE_INLINE void warp_barrier([[maybe_unused]] CallSite site = CallSite::here()) {
#ifdef __CUDACC__
  __syncwarp();
#else
  executor::wait_for_warp(site);
#endif
}

// The `value` of lane `source`, modulo 32.
template <class T>
PUMICE_DEVICE_INLINE T shuffle(T value, int source,
                               [[maybe_unused]] CallSite site = CallSite::here()) {
#ifdef __CUDACC__
  return __shfl_sync(all_lanes, value, source);
#else
  return executor::exchange(value, site)[source & (warp_size - 1)];
#endif
}

template <class T>
PUMICE_DEVICE_INLINE T shuffle_xor(T value, int mask,
                                   [[maybe_unused]] CallSite site = CallSite::here()) {
#ifdef __CUDACC__
  return __shfl_xor_sync(all_lanes, value, mask);
#else
  return shuffle(value, lane_index() ^ mask, site);
#endif
}

// Bit i is lane i's vote.
PUMICE_DEVICE_INLINE std::uint32_t warp_ballot(bool vote,
                                               [[maybe_unused]] CallSite site = CallSite::here()) {
#ifdef __CUDACC__
  return __ballot_sync(all_lanes, vote);
#else
  return executor::reduce(static_cast<std::uint32_t>(vote) << lane_index(), site,
                          [](std::uint32_t a, std::uint32_t b) { return a | b; });
#endif
}

PUMICE_DEVICE_INLINE bool warp_any(bool vote, CallSite site = CallSite::here()) {
  return warp_ballot(vote, site) != 0;
}

// Bit i says whether lane i has this lane's `value`.
PUMICE_DEVICE_INLINE std::uint32_t warp_match(std::int32_t value,
                                              [[maybe_unused]] CallSite site = CallSite::here()) {
#ifdef __CUDACC__
  return __match_any_sync(all_lanes, value);
#else
  const std::int32_t* values = executor::exchange(value, site);
  std::uint32_t same = 0;
  for (int lane = 0; lane < warp_size; ++lane) same |= (values[lane] == value ? 1U : 0U) << lane;
  return same;
#endif
}

template <class T>
PUMICE_DEVICE_INLINE T warp_sum(T value, CallSite site = CallSite::here()) {
#ifdef __CUDACC__
  PUMICE_UNROLL
  for (int mask = warp_size / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask, site);
  return value;
#else
  return executor::reduce(value, site, [](T a, T b) { return a + b; });
#endif
}

PUMICE_DEVICE_INLINE std::int32_t warp_max(std::int32_t value,
                                           [[maybe_unused]] CallSite site = CallSite::here()) {
#ifdef __CUDACC__
  return __reduce_max_sync(all_lanes, value);
#else
  return executor::reduce(value, site, [](std::int32_t a, std::int32_t b) { return max(a, b); });
#endif
}

// `scratch` is shared memory with an element for each warp. It may be reused as soon as this
// returns. The block must consist of whole warps.
template <class T>
PUMICE_DEVICE_INLINE T block_sum(T value, T* scratch, CallSite site = CallSite::here()) {
  value = warp_sum(value, site);
  if (lane_index() == 0) scratch[warp_index()] = value;
  block_barrier(site);
  value = lane_index() < static_cast<int>(blockDim.x / warp_size) ? scratch[lane_index()] : T{};
  block_barrier(site);
  return warp_sum(value, site);
}

struct PrefixSum {
  std::int32_t before;  // of the threads with lower indices
  std::int32_t total;
};

// `scratch` is as for block_sum.
PUMICE_DEVICE_INLINE PrefixSum block_prefix_sum(std::int32_t value, std::int32_t* scratch,
                                                CallSite site = CallSite::here()) {
  std::int32_t through = value;
  PUMICE_UNROLL
  for (int distance = 1; distance < warp_size; distance *= 2) {
    const std::int32_t earlier = shuffle(through, lane_index() - distance + warp_size, site);
    if (lane_index() >= distance) through += earlier;
  }
  if (lane_index() == warp_size - 1) scratch[warp_index()] = through;
  block_barrier(site);
  PrefixSum sum{.before = through - value, .total = 0};
  for (int warp = 0; warp < static_cast<int>(blockDim.x / warp_size); ++warp) {
    if (warp < warp_index()) sum.before += scratch[warp];
    sum.total += scratch[warp];
  }
  block_barrier(site);
  return sum;
}

}  // namespace pumice::PUMICE_TARGET
