// Checks a reduction over lists of rows, and shares it among the threads.
#include <algorithm>
#include <vector>

#include "core/buffers.h"
#include "core/checks.h"
#include "core/huge_pages.h"
#include "sparse/ranges.h"
#include "sparse/row_checks.h"

namespace pumice {
namespace {

constexpr std::int64_t elements_a_task = 1 << 13;

PoolJob checked_job(std::string_view op, std::string_view source_name, const TensorView& source,
                    const RowLists& lists, std::string_view result_name, const Buffer& result,
                    const SparseCall& call) {
  check_floating(op, source_name, source.dtype);
  check_matrix(op, source_name, source);
  const PoolJob job{.dtype = source.dtype,
                    .lists = checked_lists(op, lists, source.device, call),
                    .rows = source.sizes[0],
                    .channels = source.sizes[1],
                    .source = source.data,
                    .result = result.data};
  check_buffer(op, result_name, result, job.dtype, job.lists.count * job.channels, source.device);
  return job;
}

std::int32_t* checked_record(std::string_view op, const Buffer& record, Reduction reduction,
                             std::int64_t outputs, std::int64_t channels, Device device) {
  const std::int64_t count = reduction == Reduction::max ? outputs * channels : outputs;
  check_buffer(op, "record", record, DType::int32, count, device);
  return static_cast<std::int32_t*>(record.data);
}

void run_long_lists(Backend backend, const PoolJob& job) {
  std::vector<std::int64_t> lists;
  std::vector<std::int64_t> first_pieces;
  std::int64_t total = 0;
  for (std::int64_t list = 0; list < job.lists.count; ++list) {
    if (job.lists.length(list) <= piece_length) continue;
    lists.push_back(list);
    first_pieces.push_back(total);
    total += ceil_div(job.lists.length(list), piece_length);
  }
  std::vector<float> values(total * job.channels);
  std::vector<std::int32_t> winners(total * job.channels);
  std::vector<std::int32_t> counts(total);
  const auto pieces_of = [&](std::int64_t i) {
    const std::int64_t first = first_pieces[i];
    return Pieces{.values = &values[first * job.channels],
                  .winners = &winners[first * job.channels],
                  .counts = &counts[first]};
  };
  parallel_tasks(total, [&](std::int64_t piece) {
    const std::int64_t i = std::ranges::upper_bound(first_pieces, piece) - first_pieces.begin() - 1;
    PUMICE_CPU_KERNEL(backend, pool_piece)(job, lists[i], piece - first_pieces[i], pieces_of(i));
  });
  parallel_tasks(std::ssize(lists), [&](std::int64_t i) {
    PUMICE_CPU_KERNEL(backend, merge_pieces)(job, lists[i], pieces_of(i));
  });
}

void run(const Target& target, const PoolJob& job, Scratch& scratch) {
  const Backend backend = target.backend;
  if (job.channels == 0 || job.lists.count == 0) return;
  if (target.is_device()) {
    PUMICE_DEVICE_KERNEL(backend, pool_lists)(job, scratch, target.stream);
    return;
  }
  advise_huge_pages(job.result, job.lists.count * job.channels * size_of(job.dtype));
  const std::int64_t rows_a_list = ceil_div(job.rows + 1, job.lists.count);
  parallel_ranges(
      job.lists.count,
      [&](std::int64_t begin, std::int64_t end) {
        PUMICE_CPU_KERNEL(backend, pool_short_lists)(job, begin, end);
      },
      ceil_div(elements_a_task, job.channels * rows_a_list));
  if (job.lists.slots > piece_length) run_long_lists(backend, job);
}

}  // namespace

void pool_rows(std::string_view op, const PoolRows& arguments, const SparseCall& call) {
  const auto& [reduction, input, lists, output, record] = arguments;
  const Target target(op, input.device, call.stream);
  PoolJob job = checked_job(op, "input", input, lists, "output", output, call);
  constexpr PoolRule rules[] = {PoolRule::sum, PoolRule::mean, PoolRule::max,
                                PoolRule::max_or_zero};
  job.rule = rules[static_cast<int>(reduction)];
  if (record.present()) {
    job.record = checked_record(op, record, reduction, job.lists.count, job.channels, input.device);
    prepare_output(record);
  }
  run(target, job, call.scratch);
}

void pool_rows_backward(std::string_view op, const PoolRowsBackward& arguments,
                        const SparseCall& call) {
  const auto& [reduction, grad_output, lists, record, input, output, grad_input] = arguments;
  const Device device = grad_output.device;
  const Target target(op, device, call.stream);
  PoolJob job = checked_job(op, "grad_output", grad_output, lists, "grad_input", grad_input, call);
  constexpr PoolRule rules[] = {PoolRule::sum, PoolRule::mean_backward, PoolRule::max_backward,
                                PoolRule::max_or_zero_backward};
  job.rule = rules[static_cast<int>(reduction)];
  if (reduction == Reduction::max_or_zero) {
    check_buffer(op, "input", input, job.dtype, grad_input.count, device);
    check_buffer(op, "output", output, job.dtype, grad_output.count(), device);
    job.forward_input = input.data;
    job.forward_output = output.data;
  } else if (reduction != Reduction::sum) {
    job.record = checked_record(op, record, reduction, job.rows, job.channels, device);
  }
  run(target, job, call.scratch);
}

}  // namespace pumice
