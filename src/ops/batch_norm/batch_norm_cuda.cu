// Batch normalization on CUDA. The matrix is read as one flat array, in tiles. The threads that
// share a tile span whole rows, so each thread stays with the same channels, and keeps their
// coefficients and sums in registers. Blocks leave partial sums, which a small kernel adds in a
// fixed order: there are no atomics.
#include "ops/batch_norm/formulas.h"
#include "rows/fragment.h"

namespace pumice::PUMICE_TARGET {
namespace {

constexpr int block_threads = 256;
// Enough to fill any card, which a small matrix does with fewer tiles a block.
constexpr std::int64_t wanted_blocks = 512;
// The number of terms in a float32 sum.
constexpr std::int64_t most_rows_per_thread = 64;
// The finishing kernels give a block this many channels, and the partial sums to its other axis.
constexpr int finished_channels = 8;

// The division into blocks, which depends only on the sizes. A row that is wider than a block is
// shared by several, along the grid's second axis.
struct Plan {
  std::int64_t elements, channels;
  int packs;    // in a row
  int members;  // threads that share a tile
  std::int64_t tile, tiles_per_block, blocks;

  static Plan of(std::int64_t rows, std::int64_t channels, int pack) {
    const auto packs = static_cast<int>(channels / pack);
    const int members = packs < block_threads ? block_threads / packs * packs : packs;
    const std::int64_t tile = std::int64_t{members} * held_with(pack);
    const std::int64_t tiles = ceil_div(rows * channels, tile);
    const std::int64_t each =
        smaller(1 + (tiles / wanted_blocks), most_rows_per_thread * pack / held_with(pack));
    return {rows * channels, channels, packs, members, tile, each, ceil_div(tiles, each)};
  }

  [[nodiscard]] LaunchShape shape(std::int64_t shared_bytes = 0) const {
    return {.blocks = blocks,
            .threads = block_threads,
            .shared_bytes = shared_bytes,
            .blocks_y = ceil_div(members, block_threads)};
  }
  [[nodiscard]] LaunchShape summing_shape() const {
    return shape(block_threads * sizeof(Sums<double>));
  }
  [[nodiscard]] LaunchShape finishing_shape() const {
    return {.blocks = ceil_div(channels, finished_channels),
            .threads = block_threads,
            .shared_bytes = block_threads * sizeof(Sums<double>)};
  }
};

// Adds up the values of the threads below `count` that are `stride` apart. The first `stride`
// threads get the results.
PUMICE_DEVICE_INLINE Sums<double> over_block(Sums<double> own, int stride, int count) {
  auto* shared = shared_memory<Sums<double>>();
  const auto thread = static_cast<int>(threadIdx.x);
  int reach = stride;
  while (2 * reach < count) reach *= 2;
  for (; reach >= stride && reach < count; count = reach, reach /= 2) {
    if (thread >= reach && thread < count) shared[thread] = own;
    block_barrier();
    if (thread + reach < count) own += shared[thread + reach];
  }
  block_barrier();
  return own;
}

// One thread's channels and tiles. Element i of a fragment belongs to channel(i % pack).
template <int pack>
class Share {
 public:
  static constexpr int held = held_with(pack);

  PUMICE_DEVICE_INLINE explicit Share(const Plan& plan)
      : plan_(plan), member_(static_cast<int>((blockIdx.y * block_threads) + threadIdx.x)) {}

  [[nodiscard]] PUMICE_DEVICE_INLINE int channel(int j) const {
    return (member_ % plan_.packs * pack) + j;
  }

  [[nodiscard]] PUMICE_DEVICE_INLINE Pack<float, pack> of(const float* vectors, int row) const {
    return load_pack<pack>(vectors + (row * plan_.channels) + channel(0));
  }

  // Calls `body(start, columns)` for each of the block's tiles.
  template <class Body>
  PUMICE_DEVICE_INLINE void sweep(const Body& body) const {
    if (member_ >= plan_.members) return;
    const std::int64_t span = plan_.tiles_per_block * plan_.tile;
    const std::int64_t end = smaller((blockIdx.x + std::int64_t{1}) * span, plan_.elements);
    PUMICE_NO_UNROLL
    for (std::int64_t start = blockIdx.x * span; start < end; start += plan_.tile) {
      const auto width = static_cast<int>(smaller(plan_.tile, end - start));
      body(start, Columns<pack>{member_, plan_.members, width});
    }
  }

  // All of the block's threads must call it.
  PUMICE_DEVICE_INLINE void leave(Sums<double>* partials, int j, Sums<double> sums) const {
    if (plan_.members > plan_.packs) sums = over_block(sums, plan_.packs, plan_.members);
    if (member_ < plan_.packs) partials[(blockIdx.x * plan_.channels) + channel(j)] = sums;
  }

 private:
  const Plan& plan_;
  int member_;
};

template <int pack>
struct Affines {
  Pack<float, pack> mean, scale, bias;

  PUMICE_DEVICE_INLINE Affines(const Share<pack>& share, const float* coefficients)
      : mean(share.of(coefficients, 0)),
        scale(share.of(coefficients, 1)),
        bias(share.of(coefficients, 2)) {}

  PUMICE_DEVICE_INLINE Affine<float> operator[](int i) const {
    return {mean.values[i % pack], scale.values[i % pack], bias.values[i % pack]};
  }
};

// A thread's shift is the mean of its part of the first tile.
template <int pack>
__global__ void __launch_bounds__(block_threads)
    measure(__grid_constant__ GridConstant<batch_norm::Forward> job,
            __grid_constant__ GridConstant<Plan> plan, Sums<double>* partials) {
  const Share<pack> share(plan);
  float shift[pack]{};
  Sums<float> sums[pack]{};
  int count = 0;
  share.sweep([&](std::int64_t start, Columns<pack> columns) {
    RowFragment<pack> x;
    x.load(job.input, start, columns, 0);
    const bool first = count == 0;
    PUMICE_UNROLL
    for (int i = 0; i < share.held; i += pack) count += columns.has(i) ? 1 : 0;
    if (first && count > 0) {
      PUMICE_UNROLL
      for (int i = 0; i < share.held; ++i) shift[i % pack] += x[i];
      PUMICE_UNROLL
      for (float& each : shift) each = finite_or_zero(each / static_cast<float>(count));
    }
    PUMICE_UNROLL
    for (int i = 0; i < share.held; ++i) {
      const float deviation = x[i] - shift[i % pack];
      if (columns.has(i)) sums[i % pack].add(deviation, deviation);
    }
  });
  PUMICE_UNROLL
  for (int j = 0; j < pack; ++j) {
    const float origin = origin_of(job, share.channel(j));
    share.leave(partials, j, moved_to_origin(sums[j], count, shift[j], origin));
  }
}

// Calls `finish(channel, sums)` in one thread for each of the block's channels.
template <class Finish>
PUMICE_DEVICE_INLINE void add_partials(const Sums<double>* partials, std::int64_t blocks,
                                       std::int64_t channels, const Finish& finish) {
  const auto thread = static_cast<int>(threadIdx.x);
  const std::int64_t channel =
      (std::int64_t{blockIdx.x} * finished_channels) + (thread % finished_channels);
  Sums<double> sums{};
  for (std::int64_t block = thread / finished_channels; block < blocks && channel < channels;
       block += block_threads / finished_channels) {
    sums += partials[(block * channels) + channel];
  }
  sums = over_block(sums, finished_channels, block_threads);
  if (thread < finished_channels && channel < channels) finish(channel, sums);
}

__global__ void __launch_bounds__(block_threads)
    finish_forward(__grid_constant__ GridConstant<batch_norm::Forward> job,
                   const Sums<double>* partials, std::int64_t blocks) {
  add_partials(partials, blocks, job.channels, [&](std::int64_t channel, Sums<double> sums) {
    finish_statistics(job, channel, sums);
  });
}

template <int pack>
__global__ void __launch_bounds__(block_threads)
    normalize(__grid_constant__ GridConstant<batch_norm::Forward> job,
              __grid_constant__ GridConstant<Plan> plan) {
  const Share<pack> share(plan);
  const Affines<pack> affines(share, job.coefficients);
  share.sweep([&](std::int64_t start, Columns<pack> columns) {
    RowFragment<pack> x;
    RowFragment<pack> residual;
    x.request(job.input, start, columns);
    residual.load(job.residual, start, columns, -0.0F);
    x.decode(job.input.dtype);
    PUMICE_UNROLL
    for (int i = 0; i < share.held; ++i) {
      const float y = affines[i](x[i]) + residual[i];
      x[i] = job.relu ? gated(y, y) : y;
    }
    x.store(job.output, start, columns);
  });
}

// Loads the input and the gradient behind the ReLU.
template <int pack>
PUMICE_DEVICE_INLINE void load_for_backward(RowFragment<pack>& x, RowFragment<pack>& g,
                                            const batch_norm::Backward& job,
                                            const Affines<pack>& affines, std::int64_t start,
                                            Columns<pack> columns) {
  RowFragment<pack> y;
  x.request(job.input, start, columns);
  g.request(job.grad_output, start, columns);
  y.load(job.output, start, columns, 0);
  x.decode(job.input.dtype);
  g.decode(job.input.dtype);
  if (!job.relu) return;
  PUMICE_UNROLL
  for (int i = 0; i < RowFragment<pack>::held; ++i) {
    g[i] = gated(job.output.data != nullptr ? y[i] : affines[i](x[i]), g[i]);
  }
}

template <int pack>
__global__ void __launch_bounds__(block_threads)
    add_up_gradients(__grid_constant__ GridConstant<batch_norm::Backward> job,
                     __grid_constant__ GridConstant<Plan> plan, Sums<double>* partials) {
  const Share<pack> share(plan);
  const Affines<pack> affines(share, job.coefficients);
  Sums<float> sums[pack]{};
  share.sweep([&](std::int64_t start, Columns<pack> columns) {
    RowFragment<pack> x;
    RowFragment<pack> g;
    load_for_backward(x, g, job, affines, start, columns);
    PUMICE_UNROLL
    for (int i = 0; i < share.held; ++i) {
      if (columns.has(i)) sums[i % pack].add(g[i], x[i] - affines[i].mean);
    }
  });
  PUMICE_UNROLL
  for (int j = 0; j < pack; ++j) share.leave(partials, j, {sums[j].plain, sums[j].product});
}

__global__ void __launch_bounds__(block_threads)
    finish_backward(__grid_constant__ GridConstant<batch_norm::Backward> job,
                    const Sums<double>* partials, std::int64_t blocks, Trend<float>* trends) {
  add_partials(partials, blocks, job.channels, [&](std::int64_t channel, Sums<double> sums) {
    trends[channel] = finish_gradients(job, channel, sums);
  });
}

template <int pack>
__global__ void __launch_bounds__(block_threads)
    propagate(__grid_constant__ GridConstant<batch_norm::Backward> job,
              __grid_constant__ GridConstant<Plan> plan, const Trend<float>* trends) {
  const Share<pack> share(plan);
  const Affines<pack> affines(share, job.coefficients);
  Trend<float> trend[pack]{};
  if (job.batch_statistics && job.grad_input.data != nullptr) {
    PUMICE_UNROLL
    for (int j = 0; j < pack; ++j) trend[j] = trends[share.channel(j)];
  }
  share.sweep([&](std::int64_t start, Columns<pack> columns) {
    RowFragment<pack> x;
    RowFragment<pack> g;
    load_for_backward(x, g, job, affines, start, columns);
    if (job.grad_residual.data != nullptr) g.store(job.grad_residual, start, columns);
    if (job.grad_input.data == nullptr) return;
    PUMICE_UNROLL
    for (int i = 0; i < share.held; ++i) {
      if (job.batch_statistics) g[i] = trend[i % pack].removed_from(g[i], x[i] - affines[i].mean);
      g[i] *= affines[i].scale;
    }
    g.store(job.grad_input, start, columns);
  });
}

int pack_for(std::int64_t channels, std::initializer_list<const void*> operands) {
  std::uintptr_t addresses = 0;
  for (const void* each : operands) addresses |= reinterpret_cast<std::uintptr_t>(each);
  return channels % 4 == 0 && addresses % 16 == 0 ? 4 : 1;
}

}  // namespace

// A row of Sums that holds the trends, and then each block's.
std::int64_t batch_norm_bytes(std::int64_t rows, std::int64_t channels, bool sums) {
  if (!sums) return 0;
  const std::int64_t single = Plan::of(rows, channels, 1).blocks;
  const std::int64_t packed = channels % 4 == 0 ? Plan::of(rows, channels, 4).blocks : 0;
  return (1 + (single > packed ? single : packed)) * channels * std::int64_t{sizeof(Sums<double>)};
}

void run_batch_norm_forward(const batch_norm::Forward& job, void* workspace, Stream stream) {
  const int pack = pack_for(job.channels,
                            {job.input.data, job.residual.data, job.output.data, job.coefficients});
  const Plan plan = Plan::of(job.rows, job.channels, pack);
  auto* partials = static_cast<Sums<double>*>(workspace);
  const bool from_batch = job.statistics == BatchStatistics::batch;
  if (from_batch) {
    launch("batch_norm_measure", pack == 4 ? measure<4> : measure<1>, plan.summing_shape(), stream,
           job, plan, partials);
  }
  if (job.statistics != BatchStatistics::recorded) {
    launch("batch_norm_finish", finish_forward, plan.finishing_shape(), stream, job, partials,
           from_batch ? plan.blocks : 0);
  }
  launch("batch_norm", pack == 4 ? normalize<4> : normalize<1>, plan.shape(), stream, job, plan);
}

void run_batch_norm_backward(const batch_norm::Backward& job, void* workspace, Stream stream) {
  const int pack =
      pack_for(job.channels, {job.grad_output.data, job.input.data, job.output.data,
                              job.grad_input.data, job.grad_residual.data, job.coefficients});
  const Plan plan = Plan::of(job.rows, job.channels, pack);
  auto* trends = static_cast<Trend<float>*>(workspace);
  if (job.needs_sums()) {
    Sums<double>* partials = static_cast<Sums<double>*>(workspace) + job.channels;
    launch("batch_norm_backward_sums", pack == 4 ? add_up_gradients<4> : add_up_gradients<1>,
           plan.summing_shape(), stream, job, plan, partials);
    launch("batch_norm_backward_finish", finish_backward, plan.finishing_shape(), stream, job,
           partials, plan.blocks, trends);
  }
  if (!job.writes_rows()) return;
  launch("batch_norm_backward", pack == 4 ? propagate<4> : propagate<1>, plan.shape(), stream, job,
         plan, trends);
}

}  // namespace pumice::PUMICE_TARGET
