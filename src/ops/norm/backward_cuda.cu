// The backward pass on CUDA, which reads its inputs once. By width, a row lives in the registers
// of part of a warp, a warp, a block, or several blocks that exchange their sums.
//
// A thread keeps the same columns for all its rows, and sums the parameters'
// gradients in registers. Each block leaves one part, and a second kernel adds the parts in order.
#include "ops/norm/exchange.h"
#include "ops/norm/formulas.h"
#include "ops/norm/kernels.h"
#include "rows/fragment.h"

namespace pumice::PUMICE_TARGET {
namespace {

// Five fragments need up to 128 registers, which a multiprocessor has for this many threads.
constexpr int resident_threads = 512;
// Two blocks of this size share one, so that one computes while the other waits.
constexpr int usual_threads = resident_threads / 2;
// The most rows that one float sums. More rows get further waves of blocks.
constexpr int run_rows = 64;

struct Plan {
  int tiles;    // blocks to a row
  int members;  // threads to a tile
  int threads;
  int parts;
  float* weight_partials;
  float* bias_partials;
  std::uint64_t* slots;
};

struct Shared {
  Sums<float> team[Team::scratch_elements];
  Exchange::Outcome outcome;
  float columns[usual_threads * held_with(8)];
};

// One tile of one row, on its way to grad_input.
template <int pack>
struct Tile {
  static constexpr int held = held_with(pack);
  RowFragment<pack> grad;  // grad_output, and after `weigh` its product with the weight
  RowFragment<pack> normal;
  RowFragment<pack> weight;

  PUMICE_DEVICE_INLINE void read(const norm::Backward& problem, std::int64_t row,
                                 std::int64_t first_column, Statistics statistics,
                                 Columns<pack> columns) {
    const std::int64_t at = (row * problem.width) + first_column;
    normal.request(problem.saved, at, columns);
    grad.request(problem.grad_output, at, columns);
    normal.decode(problem.saved.dtype);
    grad.decode(problem.grad_output.dtype);
    if (problem.from_output) {
      weight.load(problem.bias, first_column, columns, 0);
      PUMICE_UNROLL
      for (int i = 0; i < held; ++i) normal[i] -= weight[i];
    } else {
      PUMICE_UNROLL
      for (int i = 0; i < held; ++i) normal[i] = normalized(normal[i], statistics);
    }
    weight.load(problem.weight, first_column, columns, 1);
    if (!problem.from_output) return;
    PUMICE_UNROLL
    for (int i = 0; i < held; ++i) normal[i] /= columns.has(i) ? weight[i] : 1;
  }

  PUMICE_DEVICE_INLINE void accumulate(RowFragment<pack>& grad_weight,
                                       RowFragment<pack>& grad_bias) const {
    PUMICE_UNROLL
    for (int i = 0; i < held; ++i) {
      grad_weight[i] = fma(grad[i], normal[i], grad_weight[i]);
      grad_bias[i] += grad[i];
    }
  }

  PUMICE_DEVICE_INLINE Sums<float> weigh(Columns<pack> columns) {
    Sums<float> sums{};
    PUMICE_UNROLL
    for (int i = 0; i < held; ++i) {
      grad[i] *= weight[i];
      if (columns.has(i)) sums.add(grad[i], normal[i]);
    }
    return sums;
  }

  PUMICE_DEVICE_INLINE void write(const norm::Backward& problem, std::int64_t at, Sums<float> sums,
                                  float rstd, Columns<pack> columns) {
    const Projection projection =
        projection_of(sums, problem.centered, static_cast<float>(problem.width));
    PUMICE_UNROLL
    for (int i = 0; i < held; ++i) grad[i] = input_gradient(grad[i], normal[i], projection, rstd);
    if (problem.grad_sum.data != nullptr) {
      normal.load(problem.grad_sum, at, columns, 0);
      PUMICE_UNROLL
      for (int i = 0; i < held; ++i) grad[i] += normal[i];
    }
    grad.store(problem.grad_input, at, columns);
  }
};

// Adds up what the block's teams hold for the same columns, and stores it at `partials + at`.
template <int pack>
PUMICE_DEVICE_INLINE void store_part(const RowFragment<pack>& sums, float* partials,
                                     std::int64_t at, const Team& team, Columns<pack> columns) {
  if (partials == nullptr) return;
  if (team.count() == 1) {
    sums.store({partials}, at, columns);
    return;
  }
  float* staged = shared_memory<Shared>()->columns;
  block_barrier();
  PUMICE_UNROLL
  for (int i = 0; i < RowFragment<pack>::held; ++i) {
    if (columns.has(i)) staged[(team.index() * columns.width) + columns.of(i)] = sums[i];
  }
  block_barrier();
  for (int column = threadIdx.x; column < columns.width; column += blockDim.x) {
    double total = 0;
    for (int i = 0; i < team.count(); ++i) total += staged[(i * columns.width) + column];
    partials[at + column] = static_cast<float>(total);
  }
}

// What a thread keeps from row to row.
template <int pack, bool wide>
struct Worker {
  const norm::Backward& problem;
  const Plan& plan;
  int own;  // its block's tile
  Team team;
  Exchange exchange;
  RowFragment<pack> grad_weight{};
  RowFragment<pack> grad_bias{};

  [[nodiscard]] PUMICE_DEVICE_INLINE int tile_width() const {
    return plan.members * held_with(pack);
  }
  [[nodiscard]] PUMICE_DEVICE_INLINE std::int64_t first_column(int tile) const {
    return std::int64_t{tile} * tile_width();
  }
  [[nodiscard]] PUMICE_DEVICE_INLINE Columns<pack> columns_of(int tile, bool active) const {
    const auto width = static_cast<int>(smaller(problem.width - first_column(tile), tile_width()));
    return {team.member(), plan.members, active ? width : 0};
  }

  // Leaves the block's own part of the row in `tile`, and returns the whole row's sums.
  PUMICE_DEVICE_INLINE Sums<float> read_row(Tile<pack>& tile, std::int64_t row, bool active,
                                            Statistics statistics) {
    Sums<float> sums{};
    bool helped = false;
    // This runs once, unless the block sums a late neighbour's tile and then rereads its own.
    for (int target = own;; helped = true) {
      tile.read(problem, row, first_column(target), statistics, columns_of(target, active));
      if (active && !helped) tile.accumulate(grad_weight, grad_bias);
      if (problem.grad_input.data == nullptr) break;
      sums = team.sum(tile.weigh(columns_of(target, active)));
      if (!wide) break;
      const auto outcome = exchange.trade(plan.slots + (row * plan.tiles), target, sums);
      sums = outcome.sums;
      if (outcome.missing == Exchange::none && target == own) break;
      target = outcome.missing == Exchange::none ? own : outcome.missing;
    }
    if (!helped) exchange.regain_patience();
    return sums;
  }
};

template <Layout layout, bool wide>
__global__ void __launch_bounds__(resident_threads, 1)
    differentiate_rows(norm::Backward problem, Plan plan) {
  constexpr int pack = pack_of(layout);
  fix_dtypes<layout>(problem.saved, problem.grad_output, problem.grad_sum, problem.grad_input);
  if constexpr (!wide) plan.tiles = 1;
  const int own = blockIdx.x % plan.tiles;
  const int part = blockIdx.x / plan.tiles;
  Worker<pack, wide> worker{problem, plan, own, Team(plan.members),
                            Exchange(plan.tiles, &shared_memory<Shared>()->outcome)};
  const Team& team = worker.team;
  const int teams = wide ? 1 : team.count();
  const int step = plan.parts * teams;

  for (std::int64_t first = std::int64_t{part} * teams; first < problem.rows; first += step) {
    const bool active = wide || first + team.index() < problem.rows;
    const std::int64_t row = active && !wide ? first + team.index() : first;
    const std::int64_t at = (row * problem.width) + worker.first_column(own);
    const Columns<pack> columns = worker.columns_of(own, active);
    columns.prefetch(problem.grad_sum, at);
    if (row + step < problem.rows) {
      columns.prefetch(problem.saved, at + (step * problem.width));
      columns.prefetch(problem.grad_output, at + (step * problem.width));
    }
    const auto statistics =
        Statistics::of(problem.mean != nullptr ? problem.mean[row] : 0, problem.rstd[row]);
    Tile<pack> tile;
    const Sums<float> sums = worker.read_row(tile, row, active, statistics);
    if (problem.grad_input.data == nullptr) continue;
    tile.write(problem, at, sums, statistics.own_rstd(), columns);
  }

  const std::int64_t at = (part * problem.width) + worker.first_column(own);
  store_part(worker.grad_weight, plan.weight_partials, at, team, worker.columns_of(own, true));
  store_part(worker.grad_bias, plan.bias_partials, at, team, worker.columns_of(own, true));
}

template <Layout layout>
struct Kernels {
  static auto kernel(bool wide) {
    return wide ? differentiate_rows<layout, true> : differentiate_rows<layout, false>;
  }
};

// `slices` threads share a column's parts. blockIdx.y chooses between weight and bias.
__global__ void add_parts(__grid_constant__ GridConstant<norm::Backward> problem,
                          __grid_constant__ GridConstant<Plan> plan, int slices) {
  const float* partials = blockIdx.y == 0 ? plan.weight_partials : plan.bias_partials;
  const rows::Operand& gradient = blockIdx.y == 0 ? problem.grad_weight : problem.grad_bias;
  if (gradient.data == nullptr) return;
  const int columns = blockDim.x / slices;
  const int slice = threadIdx.x / columns;
  const std::int64_t column = (std::int64_t{blockIdx.x} * columns) + (threadIdx.x % columns);
  double total = 0;
  if (column < problem.width) {
    for (int part = slice; part < plan.parts; part += slices) {
      total += partials[(part * problem.width) + column];
    }
  }
  auto* totals = shared_memory<double>();
  totals[threadIdx.x] = total;
  block_barrier();
  if (slice > 0 || column >= problem.width) return;
  for (int i = 1; i < slices; ++i) total += totals[(i * columns) + threadIdx.x];
  with_format(gradient.dtype, [&]<class Format>(Format) {
    static_cast<Format::Storage*>(gradient.data)[column] =
        Format::encode(static_cast<float>(total));
  });
}

Plan plan_for(const norm::Backward& problem, int pack, Device device) {
  const std::int64_t held = held_with(pack);
  Plan plan{.tiles = 1};
  if (problem.width > resident_threads * held) {
    plan.tiles = static_cast<int>(ceil_div(problem.width, usual_threads * held));
  }
  plan.members = team_size(ceil_div(problem.width, plan.tiles), held_with(pack));
  const int teams = plan.tiles > 1 ? 1 : max(usual_threads / plan.members, 1);
  plan.threads = teams * plan.members;
  const int resident = multiprocessor_count(device) * (resident_threads / plan.threads);
  const std::int64_t wave = max(resident / plan.tiles, 1);
  const std::int64_t turns = ceil_div(problem.rows, teams);
  plan.parts = static_cast<int>(smaller(turns, round_up(ceil_div(turns, run_rows), wave)));
  return plan;
}

// The workspace holds the weight's parts, the bias's parts and the exchange's slots.
std::int64_t part_floats(const norm::Backward& problem, const Plan& plan,
                         const rows::Operand& gradient) {
  return gradient.data == nullptr ? 0 : round_up(plan.parts * problem.width, 4);
}

std::int64_t slot_count(const norm::Backward& problem, const Plan& plan) {
  return plan.tiles == 1 ? 0 : problem.rows * plan.tiles;
}

}  // namespace

// Packing may yet change the operands' alignment, so this allows for either kind of plan.
std::int64_t norm_backward_floats(const norm::Backward& problem, Device device) {
  std::int64_t most = 0;
  for (const int pack : {1, 8}) {
    const Plan plan = plan_for(problem, pack, device);
    const std::int64_t floats = part_floats(problem, plan, problem.grad_weight) +
                                part_floats(problem, plan, problem.grad_bias) +
                                (2 * slot_count(problem, plan));
    if (floats > most) most = floats;
  }
  return most;
}

void run_norm_backward(const norm::Backward& problem, float* workspace, Stream stream) {
  const Layout layout = choose_layout(
      problem.width, {problem.saved, problem.grad_output, problem.grad_sum, problem.grad_input},
      {problem.weight, problem.bias});
  Plan plan = plan_for(problem, pack_of(layout), stream.device);
  if (problem.grad_weight.data != nullptr) plan.weight_partials = workspace;
  workspace += part_floats(problem, plan, problem.grad_weight);
  if (problem.grad_bias.data != nullptr) plan.bias_partials = workspace;
  workspace += part_floats(problem, plan, problem.grad_bias);
  plan.slots = reinterpret_cast<std::uint64_t*>(workspace);
  if (const std::int64_t slots = slot_count(problem, plan); slots > 0) {
    fill_zero_async(plan.slots, slots * sizeof *plan.slots, stream);
  }

  launch("norm_backward", kernel_for<Kernels>(layout, plan.tiles > 1),
         {.blocks = std::int64_t{plan.parts} * plan.tiles,
          .threads = plan.threads,
          .shared_bytes = sizeof(Shared)},
         stream, problem, plan);
  if (problem.grad_weight.data == nullptr && problem.grad_bias.data == nullptr) return;

  int slices = 1;
  while (slices < 16 && 8 * slices < plan.parts) slices *= 2;
  launch("norm_backward", add_parts,
         {.blocks = ceil_div(problem.width, usual_threads / slices),
          .threads = usual_threads,
          .shared_bytes = usual_threads * sizeof(double),
          .blocks_y = 2},
         stream, problem, plan, slices);
}

}  // namespace pumice::PUMICE_TARGET
