// A weight's gradient: for each tap, the sum over its pairs of grad_output times input.
//
// A block owns one tap's tile of one copy of the gradient. It lists the pairs of a span of columns,
// sorted by mask or not, so it multiplies no missing neighbour. The blocks of all taps take the
// same spans at about the same time, while those rows are in the L2 cache.
#include "sparse/conv/rows.h"
#include "sparse/conv/tile.h"

// Offsets within a tile fit 32 bits, and 64 would cost registers.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace pumice::PUMICE_TARGET {
namespace {

// The channels of one operand that a block reads.
template <class Math>
struct Slice {
  static constexpr int width = panel_size / Math::piece_size;
  const Piece* first;
  std::uint32_t pitch;
  int pieces;

  PUMICE_DEVICE_INLINE Slice(const void* features, GroupChannels channels, std::int64_t group,
                             int first_panel)
      : first(computed_once(static_cast<const Piece*>(features) + (group * channels.pieces) +
                            (std::int64_t{first_panel} * width))),
        pitch(channels.row_bytes),
        pieces(channels.pieces - (first_panel * width)) {}

  // Two rows at a time, so that the second's lookup does not wait for the first's copy.
  PUMICE_DEVICE_INLINE void fetch(Piece* panels, int count, const std::int32_t* rows) const {
    constexpr unsigned half = panel_pieces / 2;
    PUMICE_NO_UNROLL
    for (unsigned i = threadIdx.x; i < count * half; i += blockDim.x) {
      const auto panel = static_cast<int>(i / half);
      const auto row = static_cast<int>(i % half / width);
      const auto own = static_cast<int>(i % width);
      const bool inside = (panel * width) + own < pieces;
      const Piece* from = first + (inside ? (panel * width) + own : 0);
      const std::int32_t upper = inside ? rows[row] : -1;
      const std::int32_t lower = inside ? rows[row + (Math::depth / 2)] : -1;
      Piece* to = panels + (panel * panel_pieces) + piece_at<width>(row, own);
      fetch_piece(to, from, pitch, upper);
      fetch_piece(to + half, from, pitch, lower);
    }
  }
};

template <class Math>
__global__ void __launch_bounds__(most_tile_threads, Math::resident_blocks)
    weight_gradient_tiles(__grid_constant__ GridConstant<DeviceGradientJob> job, GradientCut cut) {
  const DeviceShape& shape = job.shape;
  unsigned block = blockIdx.x;
  const auto take = [&](std::int64_t count) {
    const unsigned digit = block % static_cast<unsigned>(count);
    block /= static_cast<unsigned>(count);
    return static_cast<int>(digit);
  };
  const int first_right = take(cut.inputs.tiles) * cut.inputs.panels;
  const int first_left = take(cut.outputs.tiles) * cut.outputs.panels;
  const int line = take(job.table.taps);
  const int group = static_cast<int>(block);
  const ConvTile tile{.left_panels = cut.outputs.panels,
                      .right_panels = cut.inputs.panels,
                      .live_left = min(cut.outputs.panels, shape.outputs.panels - first_left),
                      .live_right = min(cut.inputs.panels, shape.inputs.panels - first_right)};
  const Slice<Math> grads(job.grad_output, shape.outputs, group, first_left);
  const Slice<Math> inputs(job.input, shape.inputs, group, first_right);
  const PairList pairs{.memory = tile.shared_integers(), .span = cut.span()};

  PanelSums sums[2]{};
  PUMICE_NO_UNROLL
  for (unsigned span = blockIdx.y; std::int64_t{span} * pairs.span < job.table.columns;
       span += gridDim.y) {
    const int count = pairs.fill<GradientCut::columns_per_thread>(
        job.table, line, std::int64_t{span} * pairs.span, job.input_rows);
    int next = 0;
    multiply_tile<Math, Depth::across>(
        sums, tile, (count + Math::depth - 1) / Math::depth, [&](Piece* left, Piece* right) {
          grads.fetch(left, tile.live_left, pairs.targets() + next);
          inputs.fetch(right, tile.live_right, pairs.sources() + next);
          next += Math::depth;
        });
  }

  using Share = LaneShare<Math, Depth::across>;
  const std::int64_t tap = job.table.first_tap + (line * job.table.tap_step);
  const std::int64_t top = (((group * shape.taps) + tap) * shape.weight_rows()) +
                           (std::int64_t{first_left + tile.own_left()} * panel_size);
  float* partial = job.partials + (blockIdx.y * shape.partial_size()) +
                   (std::int64_t{first_right + tile.own_right()} * panel_size);
  PUMICE_UNROLL
  for (int i = 0; i < 8; ++i) {
    if (i / 4 >= tile.own_count()) break;
    const std::int64_t row = top + (i / 4 * panel_size) + Share::left(i % 4);
    PUMICE_UNROLL
    for (int j = 0; j < 8; j += 2) {
      store_pack(partial + (row * shape.partial_width()) + Share::right(j),
                 Pack<float, 2>{{sums[i / 4].at(i % 4, j), sums[i / 4].at(i % 4, j + 1)}});
    }
  }
}

}  // namespace

void run_weight_gradient(const DeviceGradientJob& job, Stream stream) {
  const GradientCut cut = GradientCut::of(job.shape);
  const ConvTile tile{.left_panels = cut.outputs.panels, .right_panels = cut.inputs.panels};
  const LaunchShape shape{
      .blocks = job.shape.groups * job.table.taps * cut.outputs.tiles * cut.inputs.tiles,
      .threads = tile.threads(),
      .shared_bytes = tile.shared_bytes(PairList::integers_for(cut.span())),
      .blocks_y = job.copies};
  with_arithmetic(job.shape, [&]<class Math>(Math) {
    launch("sparse_conv_weight_gradient", weight_gradient_tiles<Math>, shape, stream, job, cut);
  });
}

}  // namespace pumice::PUMICE_TARGET
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
