// Checks attention's arguments and runs the back end's kernels.
#include "pumice/attention.h"

#include <cmath>

#include "core/checks.h"
#include "ops/attention/kernels.h"
#include "pumice/error.h"

namespace pumice {
namespace {

constexpr const char* op = "attention";

attention::Heads heads_of(const TensorView& view) {
  return {.data = view.data,
          .dtype = view.dtype,
          .batch_stride = view.strides[0],
          .head_stride = view.strides[1],
          .row_stride = view.strides[2],
          .column_stride = view.strides[3],
          .width = view.sizes[3]};
}

attention::Heads input_of(const char* argument, const TensorView& view,
                          std::initializer_list<std::int64_t> shape) {
  check_floating(op, argument, view.dtype);
  check_device(op, argument, view.device, Device{});
  check_shape(op, argument, view, shape);
  check_contiguous_rows(op, argument, view);
  return heads_of(view);
}

attention::Heads input_like(const char* argument, const TensorView& view, const TensorView& like) {
  return input_of(argument, view, {like.sizes[0], like.sizes[1], like.sizes[2], like.sizes[3]});
}

attention::Heads result_like(const char* argument, const TensorView& view, const TensorView& like) {
  check_distinct_elements(op, argument, view);
  return input_like(argument, view, like);
}

void check_options(const AttentionForward& arguments) {
  if (std::isnan(arguments.dropout) || arguments.dropout < 0 || arguments.dropout > 1) {
    throw ArgumentError(op, "dropout", "between 0 and 1", number_text(arguments.dropout));
  }
  if (arguments.window < 0) {
    throw ArgumentError(op, "window", "at least 0", std::to_string(arguments.window));
  }
}

attention::Forward job_of(const AttentionForward& arguments) {
  check_options(arguments);
  const auto& sizes = arguments.query.sizes;
  const std::int64_t batches = sizes[0];
  const std::int64_t heads = sizes[1];
  const std::int64_t queries = sizes[2];
  const std::int64_t key_heads = arguments.key.sizes[1];
  const std::int64_t keys = arguments.key.sizes[2];
  const std::int64_t value_width = arguments.value.sizes[3];
  if (key_heads != heads && (key_heads == 0 || heads == 0 || heads % key_heads != 0)) {
    throw ArgumentError(op, "key", "of a number of heads that divides " + std::to_string(heads),
                        std::to_string(key_heads));
  }
  const std::int64_t reach =
      arguments.window > 0 ? smaller(arguments.window - 1, queries + keys) : queries + keys;
  attention::Forward job{
      .batches = batches,
      .heads = heads,
      .group = heads == 0 ? 1 : heads / key_heads,
      .queries = queries,
      .keys = keys,
      .query = input_like("query", arguments.query, arguments.query),
      .key = input_of("key", arguments.key, {batches, key_heads, keys, sizes[3]}),
      .value = input_of("value", arguments.value, {batches, key_heads, keys, value_width}),
      .output = input_of("output", arguments.output, {batches, heads, queries, value_width}),
      .statistics = static_cast<float*>(arguments.statistics.data),
      .scale = static_cast<float>(arguments.scale),
      .behind = reach,
      .ahead = arguments.causal ? 0 : reach,
      .drop_below = static_cast<std::uint32_t>(std::ldexp(arguments.dropout, 24)),
      .kept_factor = arguments.dropout < 1 ? static_cast<float>(1 / (1 - arguments.dropout)) : 0,
      .seed = arguments.seed,
      .workers = thread_count()};
  check_distinct_elements(op, "output", arguments.output);
  check_buffer(op, "statistics", arguments.statistics, DType::float32,
               2 * batches * heads * queries, Device{});
  if (const auto& mask = arguments.mask) {
    if (mask->dtype != DType::uint8) check_floating(op, "mask", mask->dtype);
    check_device(op, "mask", mask->device, Device{});
    check_shape(op, "mask", *mask, {batches, heads, queries, keys});
    job.mask = heads_of(*mask);
  }
  return job;
}

attention::Backward job_of(const AttentionBackward& arguments) {
  const AttentionForward& forward = arguments.forward;
  return {job_of(forward), input_like("grad_output", arguments.grad_output, forward.output),
          result_like("grad_query", arguments.grad_query, forward.query),
          result_like("grad_key", arguments.grad_key, forward.key),
          result_like("grad_value", arguments.grad_value, forward.value)};
}

template <class Job>
std::int64_t bytes_of(const Job& job, std::int64_t (*floats)(const Job&)) {
  return job.batches * job.heads == 0 ? 0 : (floats(job) * size_of(DType::float32)) + 64;
}

template <class Job>
void run(const Job& job, std::int64_t (*floats)(const Job&), void (*kernel)(const Job&, float*),
         const Buffer& workspace) {
  const std::int64_t bytes = bytes_of(job, floats);
  if (bytes == 0) return;
  check_workspace(op, workspace, bytes, Device{});
  const std::uintptr_t to_cache_line = -reinterpret_cast<std::uintptr_t>(workspace.data) % 64;
  kernel(job, static_cast<float*>(workspace.data) + (to_cache_line / sizeof(float)));
}

}  // namespace

std::int64_t workspace_bytes(const AttentionForward& arguments) {
  return bytes_of(job_of(arguments), PUMICE_CPU_KERNEL(host_backend(), attention_floats));
}

std::int64_t workspace_bytes(const AttentionBackward& arguments) {
  return bytes_of(job_of(arguments), PUMICE_CPU_KERNEL(host_backend(), attention_backward_floats));
}

void attention_forward(const AttentionForward& arguments, const Buffer& workspace) {
  const Backend backend = host_backend();
  run(job_of(arguments), PUMICE_CPU_KERNEL(backend, attention_floats),
      PUMICE_CPU_KERNEL(backend, run_attention), workspace);
}

void attention_backward(const AttentionBackward& arguments, const Buffer& workspace) {
  const Backend backend = host_backend();
  run(job_of(arguments), PUMICE_CPU_KERNEL(backend, attention_backward_floats),
      PUMICE_CPU_KERNEL(backend, run_attention_backward), workspace);
}

}  // namespace pumice
