// The CUDA threads that share a tile of a row: part of a warp, a warp, or several.
#pragma once

#include "rows/reductions.h"
#include "simt/simt.h"

namespace pumice::PUMICE_TARGET {

// A power of two up to a warp, or else whole warps.
inline int team_size(std::int64_t columns, int held) {
  const std::int64_t needed = ceil_div(columns, held);
  if (needed > warp_size) return static_cast<int>(round_up(needed, warp_size));
  int size = 1;
  while (size < needed) size *= 2;
  return size;
}

class Team {
 public:
  // The start of shared memory holds two sets of one element a warp.
  static constexpr int scratch_elements = 2 * max_block_threads / warp_size;
  static constexpr std::int64_t scratch_bytes = scratch_elements * sizeof(Sums<float>);

  PUMICE_DEVICE_INLINE explicit Team(int size) : size_(size) {}

  [[nodiscard]] PUMICE_DEVICE_INLINE int size() const { return size_; }
  [[nodiscard]] PUMICE_DEVICE_INLINE int member() const { return threadIdx.x % size_; }
  // Among the block's teams.
  [[nodiscard]] PUMICE_DEVICE_INLINE int index() const { return threadIdx.x / size_; }
  [[nodiscard]] PUMICE_DEVICE_INLINE int count() const { return blockDim.x / size_; }

  // Every member gets the same bits. Teams wider than a warp wait for their whole block.
  PUMICE_DEVICE_INLINE Sums<float> sum(Sums<float> sums) {
    if (size_ < warp_size) {
      for (int mask = size_ / 2; mask > 0; mask /= 2) {
        sums += {shuffle_xor(sums.plain, mask), shuffle_xor(sums.product, mask)};
      }
      return sums;
    }
    sums = over_warp(sums);
    if (size_ == warp_size) return sums;
    return over_warp(from_each_warp(sums, Sums<float>{}));
  }

  // Likewise. No member's value may be NaN.
  PUMICE_DEVICE_INLINE float maximum(float value) {
    std::int32_t top = ordered(bit_cast<std::int32_t>(value));
    if (size_ < warp_size) {
      for (int mask = size_ / 2; mask > 0; mask /= 2) top = max(top, shuffle_xor(top, mask));
    } else {
      top = warp_max(top);
      if (size_ > warp_size) top = warp_max(from_each_warp(top, top));
    }
    return bit_cast<float>(ordered(top));
  }

  static PUMICE_DEVICE_INLINE Sums<float> over_warp(Sums<float> sums) {
    return {warp_sum(sums.plain), warp_sum(sums.product)};
  }

 private:
  // Lane i gets the value of the team's warp i, or `beyond`. With two sets of shared memory used in
  // turn, one barrier is enough.
  template <class T>
  PUMICE_DEVICE_INLINE T from_each_warp(T value, T beyond) {
    static_assert(sizeof(T) <= sizeof(Sums<float>));
    set_ ^= scratch_elements / 2;
    T* scratch = reinterpret_cast<T*>(shared_memory<Sums<float>>() + set_);
    if (lane_index() == 0) scratch[warp_index()] = value;
    block_barrier();
    const int warps = size_ / warp_size;
    return lane_index() < warps ? scratch[(index() * warps) + lane_index()] : beyond;
  }

  int size_;
  int set_ = 0;
};

}  // namespace pumice::PUMICE_TARGET
