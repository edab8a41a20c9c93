// Cuts a convolution and its gradients into tasks. No cut depends on the thread count, and each
// sum has one owner, so the bits do not depend on it either.
#include <algorithm>
#include <memory>
#include <vector>

#include "core/checks.h"
#include "core/huge_pages.h"
#include "pumice/sparse.h"
#include "sparse/backend.h"
#include "sparse/conv_checks.h"
#include "sparse/conv_jobs.h"
#include "sparse/map_checks.h"
#include "sparse/ranges.h"

namespace pumice {
namespace {

constexpr std::string_view conv_op = "sparse_conv";
constexpr std::string_view weight_op = "sparse_conv_weight_gradient";
constexpr std::string_view bias_op = "sparse_conv_bias_gradient";
constexpr std::int64_t line_bytes = 64;
constexpr std::int64_t bias_rows = 1024;

std::int64_t bytes_for(std::int64_t floats) {
  return (floats * size_of(DType::float32)) + line_bytes;
}

float* aligned_floats(const Buffer& workspace) {
  void* data = workspace.data;
  auto space = static_cast<std::size_t>(workspace.count * size_of(workspace.dtype));
  advise_huge_pages(data, static_cast<std::int64_t>(space));
  return static_cast<float*>(std::align(line_bytes, 0, data, space));
}

ConvShape shape_of(const TensorView& weight) {
  const bool depthwise = weight.sizes[1] == 1 && weight.sizes[3] == 1;
  return {.dtype = weight.dtype,
          .groups = depthwise ? 1 : weight.sizes[0],
          .outputs = weight.sizes[depthwise ? 0 : 1],
          .taps = weight.sizes[2],
          .inputs = weight.sizes[3],
          .depthwise = depthwise};
}

StridedWeight strides_of(const TensorView& weight, const ConvShape& shape) {
  return {.data = weight.data,
          .group_stride = weight.strides[0],
          .output_stride = weight.strides[shape.depthwise ? 0 : 1],
          .tap_stride = weight.strides[2],
          .input_stride = weight.strides[3]};
}

std::vector<ConvTable> tables_of(std::string_view op, const SparseRoute& route, std::int64_t taps) {
  std::vector<ConvTable> tables;
  std::int64_t listed = 0;
  for (const SparseTable& table : route.tables) {
    check_order(op, table.order);
    tables.push_back({.neighbours = static_cast<const std::int32_t*>(table.neighbours.data),
                      .order = static_cast<const std::int32_t*>(table.order.data),
                      .taps = table.taps,
                      .columns = table.neighbours.count / table.taps,
                      .first_tap = route.mirrored ? taps - 1 - listed : listed,
                      .tap_step = route.mirrored ? -1 : 1});
    listed += table.taps;
  }
  return tables;
}

template <class Body>
void for_each_weight_block(const ConvShape& shape, const Body& body) {
  const std::int64_t blocks = ceil_div(shape.inputs, conv_weight_block);
  parallel_tasks(shape.groups * blocks, [&](std::int64_t task) {
    body(task / blocks, task % blocks * conv_weight_block);
  });
}

// Runs tasks that need scratch memory, of which each thread has its own.
class Workers {
 public:
  Workers(const ConvShape& shape, std::int64_t most_tasks)
      : count_(std::min<std::int64_t>(thread_count(), most_tasks)),
        scratch_size_(conv_scratch_size(shape)) {}

  [[nodiscard]] std::int64_t floats() const { return count_ * scratch_size_; }

  // Returns the memory that follows.
  float* take_scratch(float* memory) {
    scratch_ = memory;
    parallel_tasks(count_, [&](std::int64_t worker) {
      std::fill_n(scratch_ + (worker * scratch_size_), scratch_size_, 0.0F);
    });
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

struct ConvPlan {
  ConvShape shape;
  std::int64_t tiles;
  Workers workers;
  // Sums pass from table to table in float32: in the output itself, if that is its dtype.
  std::int64_t carried_floats = 0;

  explicit ConvPlan(const SparseConv& conv)
      : shape(shape_of(conv.weight)),
        tiles(ceil_div(conv.output.sizes[0], conv_tile_rows)),
        workers(shape, tiles) {
    if (conv.route.tables.size() > 1 && shape.dtype != DType::float32) {
      carried_floats = conv.output.count();
    }
  }
  [[nodiscard]] std::int64_t bytes() const {
    return bytes_for(workers.floats() + (shape.taps * shape.tap_size()) + carried_floats);
  }
};

// All taps take the same few runs of columns at about the same time, while those rows are in the
// cache. Each of these runs adds to its own copy of the gradient.
struct GradientPlan {
  static constexpr std::int64_t tasks_wanted = 64;
  ConvShape shape;
  std::int64_t runs;
  std::int64_t copies;
  Workers workers;

  explicit GradientPlan(const SparseWeightGradient& gradient)
      : shape(shape_of(gradient.grad_weight)),
        runs(ceil_div(gradient.grad_output.sizes[0], conv_gradient_columns)),
        copies(std::min(runs, ceil_div(tasks_wanted, shape.taps))),
        workers(shape, copies * shape.taps) {}
  [[nodiscard]] std::int64_t bytes() const {
    return bytes_for(workers.floats() + (copies * shape.taps * shape.tap_size()));
  }
};

ConvPlan checked_plan(const SparseConv& conv) {
  sparse_backend(conv_op, conv.input.device);
  check_convolution(conv_op, conv.route, conv.input, conv.weight, conv.output);
  if (conv.bias.present()) {
    check_buffer(conv_op, "bias", conv.bias, conv.input.dtype, conv.output.sizes[1],
                 conv.input.device);
  }
  return ConvPlan(conv);
}

GradientPlan checked_plan(const SparseWeightGradient& gradient) {
  sparse_backend(weight_op, gradient.input.device);
  check_convolution(weight_op, gradient.route, gradient.input, gradient.grad_weight,
                    gradient.grad_output);
  check_distinct_elements(weight_op, "grad_weight", gradient.grad_weight);
  return GradientPlan(gradient);
}

}  // namespace

std::int64_t workspace_bytes(const SparseConv& arguments) {
  return checked_plan(arguments).bytes();
}

std::int64_t workspace_bytes(const SparseWeightGradient& arguments) {
  return checked_plan(arguments).bytes();
}

std::int64_t workspace_bytes(const SparseBiasGradient& arguments) {
  const auto& [grad_output, grad_bias] = arguments;
  sparse_backend(bias_op, grad_output.device);
  check_features(bias_op, "grad_output", grad_output);
  check_buffer(bias_op, "grad_bias", grad_bias, grad_output.dtype, grad_output.sizes[1],
               grad_output.device);
  return bytes_for(ceil_div(grad_output.sizes[0], bias_rows) * grad_bias.count);
}

void sparse_conv(const SparseConv& arguments, const Buffer& workspace, Stream /*stream*/) {
  const auto& [route, input, weight, bias, output] = arguments;
  ConvPlan plan = checked_plan(arguments);
  check_workspace(conv_op, workspace, plan.bytes(), input.device);
  const ConvShape& shape = plan.shape;
  const std::vector<ConvTable> tables = tables_of(conv_op, route, shape.taps);
  if (plan.tiles == 0) return;

  const Backend backend = sparse_backend(conv_op, input.device);
  float* packed = plan.workers.take_scratch(aligned_floats(workspace));
  const StridedWeight strided = strides_of(weight, shape);
  for_each_weight_block(shape, [&](std::int64_t group, std::int64_t first_input) {
    PUMICE_CPU_KERNEL(backend, pack_weight)(shape, strided, packed, group, first_input);
  });

  float* carried = plan.carried_floats > 0 ? packed + (shape.taps * shape.tap_size())
                                           : static_cast<float*>(output.data);
  const auto convolve = route.implicit ? PUMICE_CPU_KERNEL(backend, convolve_implicitly)
                                       : PUMICE_CPU_KERNEL(backend, convolve_pair_lists);
  advise_huge_pages(output.data, output.count() * size_of(output.dtype));
  for (const ConvTable& table : tables) {
    const bool is_last = &table == &tables.back();
    const ConvJob job{.shape = shape,
                      .table = table,
                      .input = input.data,
                      .input_rows = static_cast<std::uint32_t>(input.sizes[0]),
                      .packed_weight = packed,
                      .carried = &table == tables.data() ? nullptr : carried,
                      .bias = bias.data,
                      .output = is_last ? output.data : carried,
                      .output_dtype = is_last ? output.dtype : DType::float32};
    plan.workers.run(plan.tiles, [&](std::int64_t tile, float* scratch) {
      convolve(job, tile * conv_tile_rows, scratch);
    });
  }
}

void sparse_conv_weight_gradient(const SparseWeightGradient& arguments, const Buffer& workspace,
                                 Stream /*stream*/) {
  const auto& [route, input, grad_output, grad_weight] = arguments;
  GradientPlan plan = checked_plan(arguments);
  check_workspace(weight_op, workspace, plan.bytes(), input.device);
  const ConvShape& shape = plan.shape;
  const Backend backend = sparse_backend(weight_op, input.device);
  const std::vector<ConvTable> tables = tables_of(weight_op, route, shape.taps);
  float* partials = plan.workers.take_scratch(aligned_floats(workspace));

  for (const ConvTable& table : tables) {
    const WeightGradientJob job{.shape = shape,
                                .table = table,
                                .input = input.data,
                                .input_rows = static_cast<std::uint32_t>(input.sizes[0]),
                                .grad_output = grad_output.data};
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
  const StridedWeight strided = strides_of(grad_weight, shape);
  for_each_weight_block(shape, [&](std::int64_t group, std::int64_t first_input) {
    PUMICE_CPU_KERNEL(backend, unpack_weight_gradient)(shape, partials, plan.copies, strided, group,
                                                       first_input);
  });
}

void sparse_conv_bias_gradient(const SparseBiasGradient& arguments, const Buffer& workspace,
                               Stream /*stream*/) {
  const TensorView& rows = arguments.grad_output;
  check_workspace(bias_op, workspace, workspace_bytes(arguments), rows.device);
  const auto sum = PUMICE_CPU_KERNEL(sparse_backend(bias_op, rows.device), sum_rows);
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
