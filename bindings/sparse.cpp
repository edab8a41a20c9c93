#include "pumice/sparse.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <vector>

#include "families.h"
#include "sparse_calls.h"
#include "torch_interop.h"

namespace nb = nanobind;

namespace pumice::bindings {
namespace {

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

std::pair<bool, std::int64_t> index(nb::handle indices, const nb::tuple& sites,
                                    bool allow_duplicates) {
  const char* op = "SparseTensor";
  const SparseIndex arguments{.indices = view_of(indices, op, "indices"),
                              .allow_duplicates = allow_duplicates,
                              .sites = sites_of(sites, op)};
  const SparseIndexReport report = run(sparse_index, arguments, indices, op);
  return {report.sorted, report.duplicates};
}

nb::object spread(const nb::tuple& sites, const WindowSizes& window, bool transposed,
                  const Sizes& output_shape) {
  const char* op = "sparse_spread";
  const SparseSpread arguments{.input = sites_of(sites, op),
                               .window = window_of(window),
                               .transposed = transposed,
                               .output_shape = axes_of(output_shape)};
  const nb::object keys = workspace_for(arguments, sites[3], op);
  const std::int64_t count = run_in(keys, sparse_spread, arguments, op);
  return keys.attr("narrow")(0, 0, count).attr("clone")();
}

void decode(const nb::tuple& sites) {
  const SparseSites arguments = sites_of(sites, "sparse_decode");
  const Stream stream = current_stream(arguments.keys.device);
  const nb::gil_scoped_release unlocked;
  sparse_decode(arguments, stream);
}

void link(const nb::tuple& coarse, const nb::tuple& fine, const WindowSizes& window,
          bool submanifold, nb::handle neighbours) {
  const char* op = "sparse_link";
  const SparseSites from = sites_of(coarse, op);
  const SparseSites to = sites_of(fine, op);
  const Buffer table = buffer_of(neighbours, op, "neighbours");
  const Stream stream = current_stream(table.device);
  const nb::gil_scoped_release unlocked;
  sparse_link(from, to, window_of(window), submanifold, table, stream);
}

void reverse(nb::handle neighbours, nb::handle order, nb::handle reversed) {
  const char* op = "sparse_reverse";
  const SparseTable table = table_of(neighbours, order, op);
  const Buffer result = buffer_of(reversed, op, "reversed");
  const Stream stream = current_stream(result.device);
  const nb::gil_scoped_release unlocked;
  sparse_reverse(table, result, stream);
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
  module.def("sparse_decode", &decode);
  module.def("sparse_link", &link);
  module.def("sparse_reverse", &reverse, value, optional, value);
  module.def("sparse_sort_by_mask", &sort_by_mask, value, optional, value, value);
}

}  // namespace pumice::bindings
