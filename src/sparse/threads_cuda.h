// How the light kernels of maps, voxels and pools share out their work.
#pragma once

#include "simt/simt.h"

namespace pumice::PUMICE_TARGET {

constexpr int block_threads = 256;

PUMICE_DEVICE_INLINE std::int64_t thread_number() {
  return (std::int64_t{blockIdx.x} * block_threads) + threadIdx.x;
}

// A thread for each of `count` things. Along y, kernels step by gridDim.y through `layers`.
inline LaunchShape one_thread_each(std::int64_t count, std::int64_t layers = 1) {
  return {.blocks = ceil_div(count, block_threads),
          .threads = block_threads,
          .blocks_y = smaller(layers, max_blocks_y)};
}

PUMICE_DEVICE_INLINE bool is_below(std::int64_t value, std::int64_t limit) {
  return static_cast<std::uint64_t>(value) < static_cast<std::uint64_t>(limit);
}

// Its lowest set bit is the alignment that all the addresses have.
template <class... T>
std::uintptr_t bits_of(const T*... addresses) {
  return (reinterpret_cast<std::uintptr_t>(addresses) | ...);
}

// Gives each row a power of two of adjacent threads, which spares each of them a 64-bit division.
class RowTeams {
 public:
  RowTeams(std::int64_t rows, std::int64_t width, std::int64_t most_threads = block_threads)
      : rows_(rows), width_(width) {
    while ((1 << shift_) < smaller(width, most_threads)) ++shift_;
  }

  [[nodiscard]] LaunchShape shape() const { return one_thread_each(rows_ << shift_); }
  [[nodiscard]] PUMICE_DEVICE_INLINE std::int64_t row() const { return thread_number() >> shift_; }
  [[nodiscard]] PUMICE_DEVICE_INLINE bool is_idle() const { return row() >= rows_; }

  // Calls `body(i)` for this thread's share of [0, width).
  template <class Body>
  PUMICE_DEVICE_INLINE void for_each_column(const Body& body) const {
    const int team = 1 << shift_;
    PUMICE_NO_UNROLL
    for (std::int64_t i = threadIdx.x & (team - 1); i < width_; i += team) body(i);
  }

 private:
  std::int64_t rows_;
  std::int64_t width_;
  int shift_ = 0;
};

}  // namespace pumice::PUMICE_TARGET
