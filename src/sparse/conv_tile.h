// The tile main loop that every CUDA convolution kernel shares, and the products that it calls.
//
// An operand arrives in panels: 32 rows or channels, by 64 bytes of the sum's depth. A stage of
// shared memory holds the left operand's panels and then the right one's. A warp multiplies two on
// the left by one on the right, so a wider tile is more warps and not another instantiation.
#pragma once

#include "formats/floating.h"
#include "simt/async_copy.h"
#include "simt/simt.h"
#include "simt/tensor_core.h"
#include "sparse/conv_device_jobs.h"

#ifndef __CUDACC__
#include "simt/executor/tally.h"
#endif

namespace pumice::PUMICE_TARGET {

using Piece = Pack<std::uint32_t, piece_bytes / 4>;

constexpr int depth_pieces = 4;
constexpr int panel_pieces = panel_size * depth_pieces;
constexpr int stage_count = 3;
constexpr int most_tile_threads = tile_panels / 2 * tile_panels * warp_size;

template <class StorageFormat, DType mma_dtype, bool with_tensor_cores = true>
struct Arithmetic {
  using Format = StorageFormat;
  static constexpr DType dtype = mma_dtype;
  static constexpr bool on_tensor_cores = with_tensor_cores;
  static constexpr int piece_size = piece_bytes / sizeof(typename Format::Storage);
  static constexpr int depth = depth_pieces * piece_size;
  // Two full blocks on a multiprocessor leave a thread 128 registers, too few for float32.
  static constexpr int resident_blocks = dtype == DType::float32 ? 1 : 2;
};

// Named, so that they can be told apart in PTX and in profiles.
struct HalfMma : Arithmetic<Float16, DType::float16> {};
struct BrainMma : Arithmetic<BFloat16, DType::bfloat16> {};
struct Tf32Mma : Arithmetic<Float32, DType::float32> {};
struct ExactFma : Arithmetic<Float32, DType::float32, false> {};

template <class Visit>
void with_arithmetic(const DeviceShape& shape, const Visit& visit) {
  if (shape.dtype == DType::float16) return visit(HalfMma{});
  if (shape.dtype == DType::bfloat16) return visit(BrainMma{});
  return shape.tf32 ? visit(Tf32Mma{}) : visit(ExactFma{});
}

// Whether the depth runs along a panel's rows in memory, as channels do, or across them, as the
// pairs of the weight's gradient do.
enum class Depth : std::uint8_t { along, across };

// Where a piece lies in a panel with rows of `width` pieces. The exchange spreads over all the
// banks both what a quarter of a warp writes and what it reads.
template <int width = depth_pieces>
PUMICE_DEVICE_INLINE int piece_at(int row, int piece) {
  return (row * width) + (piece ^ (width == depth_pieces ? (row >> 1) & 3 : (row & 3) << 1));
}

// Copies a piece, or zeros if there is no such row. `rows` is the piece's place in row 0, and
// `pitch` is in bytes.
PUMICE_DEVICE_INLINE void fetch_piece(Piece* to, const Piece* rows, std::uint32_t pitch,
                                      std::int32_t row, CallSite site = CallSite::here()) {
  // A 64-bit product of 32-bit factors is one instruction.
  const std::uint64_t offset = std::uint64_t{as_unsigned(max(row, 0))} * pitch;
  copy_async<piece_bytes>(to, static_cast<const char*>(static_cast<const void*>(rows)) + offset,
                          row < 0 ? 0 : piece_bytes, site);
}

// A lane's share of the product of two panels: 4 rows of 8 columns.
struct PanelSums {
  Accumulator fragments[2][4];

  PUMICE_DEVICE_INLINE float& at(int row, int column) {
    return fragments[row / 2][column / 2].values[(2 * (row % 2)) + (column % 2)];
  }
};

// The panels' rows that PanelSums::at(row, column) belongs to. They are those of mma.sync, except
// where a lane would then have to read single floats.
template <class Math, Depth depth>
struct LaneShare {
  static constexpr bool adjacent = !Math::on_tensor_cores && depth == Depth::across;

  static PUMICE_DEVICE_INLINE int left(int row) {
    return adjacent ? (lane_index() / 4 * 4) + row : (lane_index() / 4) + (8 * row);
  }
  static PUMICE_DEVICE_INLINE int right(int column) {
    return adjacent ? (lane_index() % 4 * 8) + column
                    : (column / 2 * 8) + accumulator_column(column);
  }
};

enum class Side : std::uint8_t { left, right };

// Rows 16 * part and on of a panel, at one half of its depth: one A fragment, or two B fragments.
template <class Math, Depth depth, Side side>
PUMICE_DEVICE_INLINE Fragment<4> load_fragment(const Piece* panel, int part, int half) {
  const auto eighth = [&](int m) { return (2 * part) + (side == Side::left ? m % 2 : m / 2); };
  const auto quarter = [&](int m) { return (2 * half) + (side == Side::left ? m / 2 : m % 2); };
  const int matrix = lane_index() / 8;
  const int line = lane_index() % 8;
  Fragment<4> fragment;
  if constexpr (depth == Depth::along) {
    fragment = load_matrices<4>(panel + piece_at((8 * eighth(matrix)) + line, quarter(matrix)));
  } else if constexpr (Math::dtype != DType::float32) {
    fragment = load_matrices<4, Transpose::yes>(
        panel + piece_at((8 * quarter(matrix)) + line, eighth(matrix)));
  } else {
    // ldmatrix cannot transpose 32-bit values.
    PUMICE_UNROLL
    for (int m = 0; m < 4; ++m) {
      const int piece = (2 * eighth(m)) + (lane_index() / 16);
      fragment.words[m] = panel[piece_at<8>((4 * quarter(m)) + (lane_index() % 4), piece)]
                              .values[lane_index() / 4 % 4];
    }
  }
  if constexpr (Math::dtype == DType::float32) {
    PUMICE_UNROLL
    for (std::uint32_t& word : fragment.words) {
      word = to_bits(round_mantissa<13>(from_bits(word), 1U << 12));
    }
  }
  return fragment;
}

template <class Math, Depth depth>
PUMICE_DEVICE_INLINE void multiply_on_tensor_cores(PanelSums (&sums)[2], const Piece* left,
                                                   int left_panels, const Piece* right) {
  PUMICE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const Fragment<4> columns[2] = {load_fragment<Math, depth, Side::right>(right, 0, half),
                                    load_fragment<Math, depth, Side::right>(right, 1, half)};
    PUMICE_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i == 2 && left_panels == 1) break;
      const Fragment<4> rows =
          load_fragment<Math, depth, Side::left>(left + (i / 2 * panel_pieces), i % 2, half);
      PUMICE_UNROLL
      for (int j = 0; j < 4; ++j) {
        const Fragment<4>& two = columns[j / 2];
        multiply_accumulate<Math::dtype>(sums[i / 2].fragments[i % 2][j], rows,
                                         {{two.words[2 * (j % 2)], two.words[(2 * (j % 2)) + 1]}});
      }
    }
  }
}

// Four steps of the depth for each of a lane's `count` rows of a panel, by 16-byte loads.
template <int count>
struct ExactOperand {
  float values[count][4];

  template <Depth depth, class RowOf>
  static PUMICE_DEVICE_INLINE ExactOperand load(const Piece* panel, int quarter, RowOf row_of) {
    ExactOperand operand;
    PUMICE_UNROLL
    for (int i = 0; i < count; ++i) {
      const int at = depth == Depth::along
                         ? piece_at(row_of(i), quarter)
                         : piece_at<8>((4 * quarter) + (i % 4), row_of(i / 4 * 4) / 4);
      const Piece piece = load_pack<4>(panel[at].values);
      PUMICE_UNROLL
      for (int j = 0; j < 4; ++j) {
        (depth == Depth::along ? operand.values[i][j] : operand.values[(i / 4 * 4) + j][i % 4]) =
            from_bits(piece.values[j]);
      }
    }
    return operand;
  }
};

template <Depth depth>
PUMICE_DEVICE_INLINE void multiply_exactly(PanelSums (&sums)[2], const Piece* left, int left_panels,
                                           const Piece* right) {
  using Share = LaneShare<ExactFma, depth>;
  PUMICE_NO_UNROLL
  for (int quarter = 0; quarter < depth_pieces; ++quarter) {
    const auto columns =
        ExactOperand<8>::load<depth>(right, quarter, [](int i) { return Share::right(i); });
    PUMICE_UNROLL
    for (int panel = 0; panel < 2; ++panel) {
      if (panel == 1 && left_panels == 1) break;
      const auto rows = ExactOperand<4>::load<depth>(left + (panel * panel_pieces), quarter,
                                                     [](int i) { return Share::left(i); });
      PUMICE_UNROLL
      for (int k = 0; k < 4; ++k) {
        PUMICE_UNROLL
        for (int i = 0; i < 4 * 8; ++i) {
          float& sum = sums[panel].at(i / 8, i % 8);
          sum = fma(rows.values[i / 8][k], columns.values[i % 8][k], sum);
        }
      }
    }
  }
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
  Piece* const stages = shared_memory<Piece>();
  const int right = tile.left_panels * panel_pieces;
  const int own_left = tile.own_left() * panel_pieces;
  const int own_right = right + (tile.own_right() * panel_pieces);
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
    const Piece* stage = stages + fetched;
    if constexpr (Math::on_tensor_cores) {
      multiply_on_tensor_cores<Math, depth>(sums, stage + own_left, own_count, stage + own_right);
    } else {
      multiply_exactly<depth>(sums, stage + own_left, own_count, stage + own_right);
    }
#ifndef __CUDACC__
    executor::multiplications += own_count * panel_size * panel_size / warp_size * Math::depth;
#endif
  }
  block_barrier();
}

}  // namespace pumice::PUMICE_TARGET
