// The tile main loop that the CUDA kernels of every algorithm and pass share.
//
// A stage of shared memory holds the left operand's panels and then the right one's. A warp's share
// of them is fixed, so a wider tile is more warps and not another instantiation.
#pragma once

#include "simt/async_copy.h"
#include "simt/simt.h"
#include "sparse/conv/panels.h"

#ifndef __CUDACC__
#include "simt/executor/tally.h"
#endif

// Offsets into shared memory have 32 bits.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace pumice::PUMICE_TARGET {

constexpr int stage_count = 3;
constexpr int most_tile_threads = tile_panels / 2 * tile_panels * warp_size;

// Copies a piece, or zeros if there is no such row. `rows` is the piece's place in row 0, and
// `pitch` is in bytes.
PUMICE_DEVICE_INLINE void fetch_piece(Piece* to, const Piece* rows, std::uint32_t pitch,
                                      std::int32_t row, CallSite site = CallSite::here()) {
  // A 64-bit product of 32-bit factors is one instruction.
  const std::uint64_t offset = std::uint64_t{as_unsigned(max(row, 0))} * pitch;
  copy_async<piece_bytes>(to, reinterpret_cast<const char*>(rows) + offset,
                          row < 0 ? 0 : piece_bytes, site);
}

// A block's tile, in panels. Those past the live ones have room in a stage, but are neither fetched
// nor multiplied.
struct ConvTile {
  int left_panels;
  int right_panels;
  int live_left;
  int live_right;

  [[nodiscard]] PUMICE_INLINE int stage_pieces() const {
    return (left_panels + right_panels) * panel_pieces;
  }
  [[nodiscard]] PUMICE_INLINE int threads() const {
    return (left_panels + 1) / 2 * right_panels * warp_size;
  }
  // The stages begin shared memory, and the kernel's `count` integers follow.
  [[nodiscard]] std::int64_t shared_bytes(std::int64_t count) const {
    return (std::int64_t{stage_count} * stage_pieces() * piece_bytes) + (4 * count);
  }
  [[nodiscard]] PUMICE_DEVICE_INLINE std::int32_t* shared_integers() const {
    return shared_memory<std::int32_t>() + (stage_count * stage_pieces() * (piece_bytes / 4));
  }

  // This warp's first panels, and how many of its two on the left are live.
  [[nodiscard]] PUMICE_DEVICE_INLINE int own_left() const {
    return warp_index() >= right_panels ? 2 : 0;
  }
  [[nodiscard]] PUMICE_DEVICE_INLINE int own_right() const {
    return warp_index() >= right_panels ? warp_index() - right_panels : warp_index();
  }
  [[nodiscard]] PUMICE_DEVICE_INLINE int own_count() const {
    return own_right() < live_right ? min(live_left - own_left(), 2) : 0;
  }
};

// Adds `steps` stages' products to `sums`. `fetch(left, right)` starts the copies of the next one,
// two steps before its use. Shared memory may be reused as soon as this returns.
template <class Math, Depth depth, class Fetch>
PUMICE_DEVICE_INLINE void multiply_tile(PanelSums (&sums)[2], const ConvTile& tile, int steps,
                                        Fetch fetch) {
  auto* const stages = shared_memory<Piece>();
  const int right = tile.left_panels * panel_pieces;
  using Product = std::conditional_t<Math::on_tensor_cores, TensorCoreProduct<Math, depth>,
                                     ExactProduct<depth>>;
  const Product product(tile.own_left(), tile.left_panels + tile.own_right());
  const int own_count = tile.own_count();
  int fetched = 0;
  PUMICE_NO_UNROLL
  for (int step = 1 - stage_count; step < steps; ++step) {
    if (step >= 0) {
      wait_for_copies<stage_count - 2>();
      // This also frees the stage that the step before read.
      block_barrier();
    }
    if (step + stage_count - 1 < steps) fetch(stages + fetched, stages + fetched + right);
    commit_copies();
    fetched += tile.stage_pieces();
    if (fetched == stage_count * tile.stage_pieces()) fetched = 0;
    if (step < 0 || own_count <= 0) continue;
    // The stage to be fetched next is the oldest.
    product.add_to(sums, fetched, own_count);
#ifndef __CUDACC__
    executor::multiplications += own_count * panel_size * panel_size / warp_size * Math::depth;
#endif
  }
  block_barrier();
}

}  // namespace pumice::PUMICE_TARGET
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
