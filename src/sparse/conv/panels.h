// A warp's products of panels in shared memory, on tensor cores or in exact float32.
//
// A panel is 32 rows or channels of an operand, by 64 bytes of the sum's depth. A warp multiplies
// two on the left by one on the right.
#pragma once

#include "formats/floating.h"
#include "simt/registers.h"
#include "simt/tensor_core.h"
#include "sparse/conv/device_jobs.h"

// Offsets into shared memory have 32 bits.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace pumice::PUMICE_TARGET {

using Piece = Pack<std::uint32_t, piece_bytes / 4>;

constexpr int depth_pieces = 4;
constexpr int panel_pieces = panel_size * depth_pieces;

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

// Reads the fragments of a warp's panels. One is 16 rows by half the depth: an A fragment on the
// left, and two B fragments on the right.
template <class Math, Depth depth, Side side>
class FragmentReader {
 public:
  PUMICE_DEVICE_INLINE explicit FragmentReader(int panel) : place_(panel * panel_pieces) {
    const int matrix = lane_index() / 8;
    const int line = lane_index() % 8;
    if constexpr (depth == Depth::along) {
      place_ += piece_at((8 * eighth(matrix)) + line, quarter(matrix));
    } else if constexpr (Math::dtype != DType::float32) {
      place_ += piece_at((8 * quarter(matrix)) + line, eighth(matrix));
    } else {
      place_ += piece_at<8>(lane_index() % 4, lane_index() / 16);
    }
    place_ = computed_once(place_);
  }

  // `stage` counts pieces, and `part` counts 16 rows, on into the next panel.
  [[nodiscard]] PUMICE_DEVICE_INLINE Fragment<4> read(int stage, int part, int half) const {
    const Piece* panel = shared_memory<Piece>() + (part / 2 * panel_pieces);
    const auto at = [&](int sixteens, int twos) {
      return panel + (sixteens * panel_pieces / 2) + ((stage + place_) ^ (2 * twos));
    };
    Fragment<4> fragment;
    if constexpr (depth == Depth::along) {
      fragment = load_matrices<4>(at(part % 2, half));
    } else if constexpr (Math::dtype != DType::float32) {
      fragment = load_matrices<4, Transpose::yes>(at(half, part % 2));
    } else {
      // ldmatrix cannot transpose 32-bit values.
      PUMICE_UNROLL
      for (int m = 0; m < 4; ++m) {
        const Piece* piece =
            at(half, (2 * (part % 2)) + eighth(m)) + (quarter(m) * panel_pieces / 4);
        fragment.words[m] = piece->values[lane_index() / 4 % 4];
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

 private:
  // Which 8 rows, and which quarter of the depth, word m of a fragment holds.
  static PUMICE_DEVICE_INLINE int eighth(int m) { return side == Side::left ? m % 2 : m / 2; }
  static PUMICE_DEVICE_INLINE int quarter(int m) { return side == Side::left ? m / 2 : m % 2; }

  int place_;
};

// A warp's products: of `count` panels of a stage from `left` on, with its panel `right`.
template <class Math, Depth depth>
class TensorCoreProduct {
 public:
  PUMICE_DEVICE_INLINE TensorCoreProduct(int left, int right) : left_(left), right_(right) {}

  PUMICE_DEVICE_INLINE void add_to(PanelSums (&sums)[2], int stage, int count) const {
    PUMICE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Fragment<4> columns[2] = {right_.read(stage, 0, half), right_.read(stage, 1, half)};
      PUMICE_UNROLL
      for (int part = 0; part < 4; ++part) {
        if (part == 2 && count == 1) break;
        const Fragment<4> rows = left_.read(stage, part, half);
        PUMICE_UNROLL
        for (int j = 0; j < 4; ++j) {
          const Fragment<4>& two = columns[j / 2];
          const int word = 2 * (j % 2);
          multiply_accumulate<Math::dtype>(sums[part / 2].fragments[part % 2][j], rows,
                                           {{two.words[word], two.words[word + 1]}});
        }
      }
    }
  }

 private:
  FragmentReader<Math, depth, Side::left> left_;
  FragmentReader<Math, depth, Side::right> right_;
};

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
class ExactProduct {
 public:
  PUMICE_DEVICE_INLINE ExactProduct(int left, int right) : left_(left), right_(right) {}

  PUMICE_DEVICE_INLINE void add_to(PanelSums (&sums)[2], int stage, int count) const {
    const Piece* left = shared_memory<Piece>() + stage + (left_ * panel_pieces);
    const Piece* right = shared_memory<Piece>() + stage + (right_ * panel_pieces);
    using Share = LaneShare<ExactFma, depth>;
    PUMICE_NO_UNROLL
    for (int quarter = 0; quarter < depth_pieces; ++quarter) {
      const auto columns =
          ExactOperand<8>::load<depth>(right, quarter, [](int i) { return Share::right(i); });
      PUMICE_UNROLL
      for (int panel = 0; panel < 2; ++panel) {
        if (panel == 1 && count == 1) break;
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

 private:
  int left_;
  int right_;
};

}  // namespace pumice::PUMICE_TARGET
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
