// Cuts a convolution and its gradients into tasks. Each sum has one owner, and its order does not
// depend on the thread count, so neither do the bits.
#include "sparse/conv/tasks.h"

#include <algorithm>
#include <memory>

#include "core/buffers.h"
#include "core/huge_pages.h"
#include "gemm/job.h"
#include "sparse/conv/integers.h"
#include "sparse/ranges.h"

namespace pumice {
namespace {

constexpr std::int64_t line_bytes = 64;
constexpr std::int64_t bias_rows = 1024;
constexpr std::int64_t shortest_tile = 32;

std::int64_t bytes_for(std::int64_t floats) {
  return (floats * size_of(DType::float32)) + line_bytes;
}

float* aligned_floats(const Buffer& workspace) {
  void* data = workspace.data;
  auto space = static_cast<std::size_t>(bytes_of(workspace));
  advise_huge_pages(data, static_cast<std::int64_t>(space));
  return static_cast<float*>(std::align(line_bytes, 0, data, space));
}

template <class Body>
void for_each_weight_block(const ConvShape& shape, const Body& body) {
  const std::int64_t blocks = ceil_div(shape.inputs, conv_weight_block);
  parallel_tasks(shape.groups * blocks, [&](std::int64_t task) {
    body(task / blocks, task % blocks * conv_weight_block);
  });
}

gemm::Words words_for(const ConvShape& shape) {
  if (shape.dtype != DType::bfloat16 || shape.depthwise) return gemm::Words::floats;
  const Backend backend = cpu_backend();
  return PUMICE_CPU_KERNEL(backend, words_for_bfloat16)(has_vnni(backend));
}

bool has_word_products(const ConvShape& shape) {
  return words_for(shape) == gemm::Words::bfloat16_pairs;
}

// Packing the input and checking the output pay where each row meets many weights.
bool suits_integers(const SparseConv& conv, const ConvShape& shape) {
  const gemm::Words words = words_for(shape);
  return (words == gemm::Words::integer_pairs || words == gemm::Words::vnni_pairs) &&
         conv.route.tables.size() == 1 && !conv.route.implicit && shape.groups == 1 &&
         shape.taps >= 9 && shape.inputs % 4 == 0 && std::min(shape.inputs, shape.outputs) >= 32 &&
         std::max(shape.inputs, shape.outputs) <= IntegerOperands::most_channels &&
         conv.input.sizes[0] <= 4 * conv.output.sizes[0];
}

// Runs tasks that need scratch memory, of which each thread has its own.
class Workers {
 public:
  Workers(std::int64_t scratch_size, std::int64_t most_tasks)
      : count_(std::min<std::int64_t>(thread_count(), most_tasks)), scratch_size_(scratch_size) {}

  [[nodiscard]] std::int64_t floats() const { return count_ * scratch_size_; }

  // Returns the memory that follows.
  float* take_scratch(float* memory) {
    scratch_ = memory;
    return memory + floats();
  }

  template <class Body>
  void run(std::int64_t tasks, const Body& body) const {
    parallel_worker_tasks(tasks, count_, [&](std::int64_t task, std::int64_t worker) {
      body(task, scratch_ + (worker * scratch_size_));
    });
  }

 private:
  std::int64_t count_;
  std::int64_t scratch_size_;
  float* scratch_ = nullptr;
};

// A small layer gets a few short tiles, and no more, since each of them reads all the weights.
std::int64_t tile_rows_for(std::int64_t rows) {
  std::int64_t tile_rows = conv_tile_rows;
  while (tile_rows > shortest_tile && rows <= 3 * tile_rows) tile_rows /= 2;
  return tile_rows;
}

struct ConvPlan {
  ConvShape shape;
  std::int64_t tile_rows;
  std::int64_t tiles;
  Workers workers;
  // Sums pass from table to table in float32: in the output itself, if that is its dtype.
  std::int64_t carried_floats = 0;
  std::int64_t integer_floats = 0;

  ConvPlan(const SparseConv& conv, const ConvShape& conv_shape)
      : shape(conv_shape),
        tile_rows(tile_rows_for(conv.output.sizes[0])),
        tiles(ceil_div(conv.output.sizes[0], tile_rows)),
        workers(conv_scratch_size(shape), tiles) {
    if (conv.route.tables.size() > 1 && shape.dtype != DType::float32) {
      carried_floats = conv.output.count();
    }
    if (suits_integers(conv, shape)) {
      integer_floats = IntegerOperands::floats_for(shape, conv.input.sizes[0]);
    }
  }
  [[nodiscard]] std::int64_t bytes() const {
    return bytes_for(workers.floats() + (shape.taps * shape.tap_size()) + carried_floats +
                     integer_floats);
  }
};

void run_in_integers(const ConvJob& job, const ConvPlan& plan, float* memory) {
  const Backend backend = cpu_backend();
  const IntegerOperands integers(job.shape, words_for(job.shape), memory);
  const std::int64_t ranges = ceil_div(job.input_rows, conv_tile_rows);
  parallel_tasks(job.shape.taps + ranges, [&](std::int64_t task) {
    if (task < ranges) {
      PUMICE_CPU_KERNEL(backend, pack_integer_rows)(job, integers, task * conv_tile_rows);
    } else {
      PUMICE_CPU_KERNEL(backend, pack_integer_tap)(job, integers, task - ranges);
    }
  });
  plan.workers.run(plan.tiles, [&](std::int64_t tile, float* scratch) {
    PUMICE_CPU_KERNEL(backend, convolve_in_integers)(job, integers, tile * plan.tile_rows, scratch);
  });
}

// With few rows, the weight is most of what a layer reads, and passing its packed copy from core to
// core would cost more than the products. So a task takes a slice of the outputs and packs its own
// part. No sum's order depends on the cut into tiles, which may therefore follow the thread count.
struct SlicedPlan {
  static constexpr std::int64_t most_rows = 2 * conv_tile_rows;
  ConvShape slice;
  std::int64_t slices;
  std::int64_t tile_rows;
  std::int64_t tiles;
  std::int64_t tasks_a_slice;
  Workers workers;

  static bool suits(const SparseConv& conv, const ConvShape& shape) {
    const std::int64_t rows = conv.output.sizes[0];
    return rows > 0 && rows <= most_rows && shape.groups == 1 && !shape.depthwise &&
           conv.route.tables.size() == 1 && !conv.route.implicit;
  }

  SlicedPlan(std::int64_t rows, const ConvShape& shape)
      : slice(slice_of(shape)),
        slices(ceil_div(shape.outputs, slice.outputs)),
        tile_rows(tile_rows_of(rows, std::max<std::int64_t>(thread_count() / slices, 1))),
        tiles(ceil_div(rows, tile_rows)),
        tasks_a_slice(std::clamp<std::int64_t>(thread_count() / slices, 1, tiles)),
        workers(conv_scratch_size(slice) + (slice.taps * slice.tap_size()),
                slices * tasks_a_slice) {}
  [[nodiscard]] std::int64_t bytes() const { return bytes_for(workers.floats()); }

 private:
  static ConvShape slice_of(ConvShape shape) {
    const std::int64_t share = round_up(ceil_div(shape.outputs, 2), conv_padding);
    shape.outputs = std::min(shape.outputs, std::clamp(share, 2 * conv_padding, 4 * conv_padding));
    return shape;
  }
  static std::int64_t tile_rows_of(std::int64_t rows, std::int64_t threads) {
    return std::max(ceil_div(rows, std::max(threads, ceil_div(rows, conv_tile_rows))),
                    shortest_tile);
  }
};

// `job` is that of the whole layer.
void run_slices(const ConvJob& job, const StridedWeight& weight, const Buffer& workspace) {
  SlicedPlan plan(job.table.columns, job.shape);
  plan.workers.take_scratch(aligned_floats(workspace));
  const Backend backend = cpu_backend();
  plan.workers.run(plan.slices * plan.tasks_a_slice, [&](std::int64_t task, float* scratch) {
    const std::int64_t first = task / plan.tasks_a_slice * plan.slice.outputs;
    const std::int64_t skipped_bytes = first * size_of(job.shape.dtype);
    float* packed = scratch + conv_scratch_size(plan.slice);
    ConvJob own = job;
    own.shape.outputs = std::min(plan.slice.outputs, job.shape.outputs - first);
    own.packed_weight = packed;
    own.tile_rows = plan.tile_rows;
    own.output = static_cast<char*>(job.output) + skipped_bytes;
    if (job.bias != nullptr) own.bias = static_cast<const char*>(job.bias) + skipped_bytes;
    StridedWeight part = weight;
    part.data = static_cast<char*>(weight.data) + (skipped_bytes * weight.output_stride);

    const ConvShape shape = own.packed_shape();
    for (std::int64_t input = 0; input < shape.inputs; input += conv_weight_block) {
      PUMICE_CPU_KERNEL(backend, pack_weight)(shape, part, job.in_words, packed, 0, input);
    }
    for (std::int64_t tile = task % plan.tasks_a_slice; tile < plan.tiles;
         tile += plan.tasks_a_slice) {
      PUMICE_CPU_KERNEL(backend, convolve_pair_lists)(own, tile * plan.tile_rows, scratch);
    }
  });
}

// All taps take the same few runs of columns at about the same time, while those rows are in the
// cache. Each of these runs adds to its own copy of the gradient.
struct GradientPlan {
  static constexpr std::int64_t tasks_wanted = 64;
  ConvShape shape;
  std::int64_t runs;
  std::int64_t copies;
  Workers workers;

  GradientPlan(const SparseWeightGradient& gradient, const ConvShape& conv_shape)
      : shape(conv_shape),
        runs(ceil_div(gradient.grad_output.sizes[0], conv_gradient_columns)),
        copies(std::min(runs, ceil_div(tasks_wanted, shape.taps))),
        workers(conv_scratch_size(shape), copies * shape.taps) {}
  [[nodiscard]] std::int64_t bytes() const {
    return bytes_for(workers.floats() + (copies * shape.taps * shape.tap_size()));
  }
};

}  // namespace

std::int64_t task_bytes(const SparseConv& arguments, const ConvShape& shape) {
  return SlicedPlan::suits(arguments, shape) ? SlicedPlan(arguments.output.sizes[0], shape).bytes()
                                             : ConvPlan(arguments, shape).bytes();
}

std::int64_t task_bytes(const SparseWeightGradient& arguments, const ConvShape& shape) {
  return GradientPlan(arguments, shape).bytes();
}

std::int64_t task_bytes(const SparseBiasGradient& arguments) {
  return bytes_for(ceil_div(arguments.grad_output.sizes[0], bias_rows) * arguments.grad_bias.count);
}

void run_tasks(const SparseConv& arguments, const ConvShape& shape,
               std::span<const ConvTable> tables, const StridedWeight& strided,
               const Buffer& workspace) {
  const auto& [route, input, weight, bias, output, allow_tf32, relu] = arguments;
  ConvJob job{.shape = shape,
              .table = tables.front(),
              .input = input.data,
              .input_rows = static_cast<std::uint32_t>(input.sizes[0]),
              .in_words = has_word_products(shape) && shape.inputs % 2 == 0 && !route.implicit,
              .bias = bias.data,
              .output = output.data,
              .output_stride = shape.output_width(),
              .output_dtype = output.dtype,
              .relu = relu};
  if (SlicedPlan::suits(arguments, shape)) {
    run_slices(job, strided, workspace);
    return;
  }
  ConvPlan plan(arguments, shape);
  if (plan.tiles == 0) return;

  const Backend backend = cpu_backend();
  float* packed = plan.workers.take_scratch(aligned_floats(workspace));
  for_each_weight_block(job.packed_shape(), [&](std::int64_t group, std::int64_t first_input) {
    PUMICE_CPU_KERNEL(backend, pack_weight)(job.packed_shape(), strided, job.in_words, packed,
                                            group, first_input);
  });
  job.packed_weight = packed;
  job.tile_rows = plan.tile_rows;

  advise_huge_pages(output.data, output.count() * size_of(output.dtype));
  float* spare = packed + (shape.taps * shape.tap_size());
  if (plan.integer_floats > 0) {
    run_in_integers(job, plan, spare);
    return;
  }
  float* carried = plan.carried_floats > 0 ? spare : static_cast<float*>(output.data);
  const auto convolve = route.implicit ? PUMICE_CPU_KERNEL(backend, convolve_implicitly)
                                       : PUMICE_CPU_KERNEL(backend, convolve_pair_lists);
  for (const ConvTable& table : tables) {
    const bool is_last = &table == &tables.back();
    job.table = table;
    job.output = is_last ? output.data : carried;
    job.output_dtype = is_last ? output.dtype : DType::float32;
    job.relu = is_last && relu;
    plan.workers.run(plan.tiles, [&](std::int64_t tile, float* scratch) {
      convolve(job, tile * plan.tile_rows, scratch);
    });
    job.carried = carried;
  }
}

void run_tasks(const SparseWeightGradient& arguments, const ConvShape& shape,
               std::span<const ConvTable> tables, const StridedWeight& strided,
               const Buffer& workspace) {
  const auto& [route, input, grad_output, grad_weight, allow_tf32] = arguments;
  GradientPlan plan(arguments, shape);
  const Backend backend = cpu_backend();
  float* partials = plan.workers.take_scratch(aligned_floats(workspace));

  for (const ConvTable& table : tables) {
    const WeightGradientJob job{.shape = shape,
                                .table = table,
                                .input = input.data,
                                .input_rows = static_cast<std::uint32_t>(input.sizes[0]),
                                .grad_output = grad_output.data,
                                .in_words = has_word_products(shape)};
    for (std::int64_t first_run = 0; first_run < plan.runs; first_run += plan.copies) {
      const std::int64_t runs = std::min(plan.copies, plan.runs - first_run);
      plan.workers.run(runs * table.taps, [&](std::int64_t task, float* scratch) {
        const std::int64_t copy = task / table.taps;
        const std::int64_t line = task % table.taps;
        const std::int64_t tap = table.first_tap + (line * table.tap_step);
        float* partial = partials + (((copy * shape.taps) + tap) * shape.tap_size());
        if (first_run == 0) std::fill_n(partial, shape.tap_size(), 0.0F);
        PUMICE_CPU_KERNEL(backend, add_weight_gradient)(
            job, line, (first_run + copy) * conv_gradient_columns, partial, scratch);
      });
    }
  }
  for_each_weight_block(shape, [&](std::int64_t group, std::int64_t first_input) {
    PUMICE_CPU_KERNEL(backend, unpack_weight_gradient)(shape, partials, plan.copies, strided, group,
                                                       first_input);
  });
}

void run_tasks(const SparseBiasGradient& arguments, const Buffer& workspace) {
  const TensorView& rows = arguments.grad_output;
  const auto sum = PUMICE_CPU_KERNEL(cpu_backend(), sum_rows);
  const std::int64_t width = rows.sizes[1];
  float* partials = aligned_floats(workspace);
  parallel_ranges(
      rows.sizes[0],
      [&](std::int64_t begin, std::int64_t end) {
        sum(static_cast<const char*>(rows.data) + (begin * width * size_of(rows.dtype)), rows.dtype,
            end - begin, width, partials + (begin / bias_rows * width), DType::float32);
      },
      bias_rows);
  sum(partials, DType::float32, ceil_div(rows.sizes[0], bias_rows), width, arguments.grad_bias.data,
      rows.dtype);
}

}  // namespace pumice
