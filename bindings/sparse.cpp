#include "pumice/sparse.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <vector>

#include "families.h"
#include "simt/device.h"
#include "sparse_calls.h"
#include "torch_interop.h"

namespace nb = nanobind;

namespace pumice::bindings {
namespace {

constexpr const char* index_op = "SparseTensor";
constexpr const char* spread_op = "sparse_spread";

using Sizes = std::vector<std::int64_t>;
using WindowSizes = std::array<Sizes, 4>;

// The operator refuses more dimensions than fit.
SparseAxes axes_of(const Sizes& sizes) {
  SparseAxes axes{};
  std::copy_n(sizes.begin(), std::min(sizes.size(), axes.size()), axes.begin());
  return axes;
}

// From (batch_size, shape, indices, keys, order).
SparseSites sites_of(const nb::tuple& sites, const char* op) {
  const auto shape = nb::cast<Sizes>(sites[1]);
  return {.dimensions = static_cast<int>(shape.size()),
          .batch_size = nb::cast<std::int64_t>(sites[0]),
          .shape = axes_of(shape),
          .indices = buffer_of(sites[2], op, "indices"),
          .keys = buffer_of(sites[3], op, "keys"),
          .order = buffer_of(sites[4], op, "order")};
}

SparseWindow window_of(const WindowSizes& window) {
  return {.kernel = axes_of(window[0]),
          .stride = axes_of(window[1]),
          .padding = axes_of(window[2]),
          .dilation = axes_of(window[3])};
}

SparseIndex index_of(nb::handle indices, const nb::tuple& sites, bool allow_duplicates) {
  return {.indices = view_of(indices, index_op, "indices"),
          .allow_duplicates = allow_duplicates,
          .sites = sites_of(sites, index_op)};
}

SparseSpread spread_of(const nb::tuple& sites, const WindowSizes& window, bool transposed,
                       const Sizes& output_shape) {
  return {.input = sites_of(sites, spread_op),
          .window = window_of(window),
          .transposed = transposed,
          .output_shape = axes_of(output_shape)};
}

nb::object first_keys(const nb::object& workspace, std::int64_t count) {
  return workspace.attr("narrow")(0, 0, count).attr("clone")();
}

std::pair<bool, std::int64_t> index(nb::handle indices, const nb::tuple& sites,
                                    bool allow_duplicates) {
  const SparseIndexReport report =
      run(sparse_index, index_of(indices, sites, allow_duplicates), indices, index_op);
  return {report.sorted, report.duplicates};
}

nb::object spread(const nb::tuple& sites, const WindowSizes& window, bool transposed,
                  const Sizes& output_shape) {
  const SparseSpread arguments = spread_of(sites, window, transposed, output_shape);
  const nb::object keys = workspace_for(arguments, sites[3], spread_op);
  return first_keys(keys, run_in(keys, sparse_spread, arguments, spread_op));
}

std::tuple<bool, std::int64_t, nb::object> index_and_spread(
    nb::handle indices, const nb::tuple& sites, bool allow_duplicates, const WindowSizes& window,
    bool transposed, const Sizes& output_shape) {
  const SparseIndex first = index_of(indices, sites, allow_duplicates);
  const SparseSpread second = spread_of(sites, window, transposed, output_shape);
  const nb::object workspace = workspace_for(first, indices, index_op);
  const nb::object keys = workspace_for(second, sites[3], spread_op);
  const Buffer for_first = buffer_of(workspace, index_op, "workspace");
  const Buffer for_second = buffer_of(keys, spread_op, "workspace");
  const auto [report, count] =
      run_on(for_first.device, sparse_index_and_spread, first, for_first, second, for_second);
  return {report.sorted, report.duplicates, first_keys(keys, count)};
}

void assert_same(nb::handle indices, const nb::tuple& sites) {
  const SparseIndex arguments = index_of(indices, sites, false);
  assert_same_indices(arguments.indices, arguments.sites, current_stream(arguments.indices.device));
}

void decode(const nb::tuple& sites) {
  const SparseSites arguments = sites_of(sites, "sparse_decode");
  run_on(arguments.keys.device, sparse_decode, arguments);
}

void link(const nb::tuple& coarse, const nb::tuple& fine, const WindowSizes& window,
          bool submanifold, nb::handle neighbours) {
  const char* op = "sparse_link";
  const SparseSites from = sites_of(coarse, op);
  const SparseSites to = sites_of(fine, op);
  const Buffer table = buffer_of(neighbours, op, "neighbours");
  run_with_scratch(neighbours, table.device, [&](const SparseCall& call) {
    sparse_link(from, to, window_of(window), submanifold, table, call);
  });
}

void reverse(nb::handle neighbours, nb::handle order, nb::handle reversed) {
  const char* op = "sparse_reverse";
  const SparseTable table = table_of(neighbours, order, op);
  const Buffer result = buffer_of(reversed, op, "reversed");
  run_on(result.device, sparse_reverse, table, result);
}

void sort_by_mask(nb::handle neighbours, nb::handle order, nb::handle sorted,
                  nb::handle sorted_order) {
  const char* op = "sparse_sort_by_mask";
  const SparseMaskSort arguments{.table = table_of(neighbours, order, op),
                                 .sorted = table_of(sorted, sorted_order, op)};
  run(sparse_sort_by_mask, arguments, neighbours, op);
}

}  // namespace

void bind_sparse(nb::module_& module) {
  const auto optional = nb::arg().none();
  const auto value = nb::arg();
  module.def("sparse_index", &index);
  module.def("sparse_spread", &spread);
  module.def("sparse_index_and_spread", &index_and_spread);
  module.def("sparse_assert_same", &assert_same);
  module.def("count_of_device_reads", &count_of_device_reads);
  module.def("sparse_decode", &decode);
  module.def("sparse_link", &link);
  module.def("sparse_reverse", &reverse, value, optional, value);
  module.def("sparse_sort_by_mask", &sort_by_mask, value, optional, value, value);
}

}  // namespace pumice::bindings
