// Checks the two sides of a neighbour table, and hands it to the CPU's tasks or to the device.
#include "core/buffers.h"
#include "core/checks.h"
#include "pumice/error.h"
#include "pumice/sparse.h"
#include "sparse/calls.h"
#include "sparse/maps/checks.h"
#include "sparse/maps/kernels.h"
#include "sparse/maps/table_jobs.h"
#include "sparse/ranges.h"
#include "sparse/target.h"

namespace pumice {
namespace {

constexpr std::string_view op = "sparse_link";

void check_submanifold(const SparseSites& coarse, const SparseSites& fine,
                       const SparseWindow& window) {
  if (coarse.keys.data != fine.keys.data || coarse.keys.count != fine.keys.count) {
    throw ArgumentError(op, "both sides of a submanifold table", "the same sites", "two sets");
  }
  for (int d = 0; d < fine.dimensions; ++d) {
    if (window.kernel[d] % 2 == 0 || window.stride[d] != 1 ||
        window.padding[d] != window.kernel[d] / 2 * window.dilation[d]) {
      throw ArgumentError(op, "a submanifold window", "odd, centred and of stride 1",
                          "another on axis " + std::to_string(d));
    }
  }
}

}  // namespace

void sparse_link(const SparseSites& coarse, const SparseSites& fine, const SparseWindow& window,
                 bool submanifold, const Buffer& neighbours, const SparseCall& call) {
  const Device device = coarse.keys.device;
  const Target target(op, device, call.stream);
  const std::int64_t columns = check_sites(op, coarse, device);
  check_sites(op, fine, device);
  if (coarse.dimensions != fine.dimensions || coarse.batch_size != fine.batch_size) {
    throw ArgumentError(op, "both sides", "of the same dimensions and batch size", "others");
  }
  const std::int64_t taps = check_window(op, window, fine.dimensions);
  if (submanifold) check_submanifold(coarse, fine, window);
  check_buffer(op, "neighbours", neighbours, DType::int32, taps * columns, device);
  check_order(op, coarse.order);
  if (target.is_device()) {
    PUMICE_DEVICE_KERNEL(target.backend, link_sites)(coarse, fine, window, submanifold,
                                                     {.taps = taps, .neighbours = neighbours},
                                                     call.scratch, call.stream);
    return;
  }

  prepare_output(neighbours);
  const LinkJob job{.coarse = coarse,
                    .fine = fine,
                    .window = window,
                    .taps = taps,
                    .submanifold = submanifold,
                    .table = static_cast<std::int32_t*>(neighbours.data)};
  const auto link = PUMICE_CPU_KERNEL(target.backend, link_columns);
  parallel_ranges(
      columns, [&](std::int64_t begin, std::int64_t end) { link(job, begin, end); },
      link_tile_length);
}

}  // namespace pumice
