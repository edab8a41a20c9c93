#include "pumice/sparse.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <vector>

#include "core/portable.h"
#include "families.h"
#include "pumice/error.h"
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

SparseTable table_of(nb::handle neighbours, nb::handle order, const char* op) {
  return {.taps = view_of(neighbours, op, "neighbours").sizes[0],
          .neighbours = buffer_of(neighbours, op, "neighbours"),
          .order = buffer_of(order, op, "order")};
}

std::vector<SparseTable> tables_of(const nb::list& tables, const nb::list& orders, const char* op) {
  if (tables.size() != orders.size()) {
    throw ArgumentError(op, "orders", "one for each table", std::to_string(orders.size()));
  }
  std::vector<SparseTable> result;
  result.reserve(tables.size());
  for (std::size_t i = 0; i < tables.size(); ++i) {
    result.push_back(table_of(tables[i], orders[i], op));
  }
  return result;
}

// The workspace is a tensor made by `like`, so that torch's allocator ties it to the stream.
template <class Arguments>
nb::object workspace_for(const Arguments& arguments, nb::handle like, const char* op) {
  const int size = size_of(view_of(like, op, "workspace").dtype);
  return like.attr("new_empty")(ceil_div(workspace_bytes(arguments), size));
}

template <class Result, class Arguments>
Result run_in(const nb::object& workspace,
              Result (*operation)(const Arguments&, const Buffer&, Stream),
              const Arguments& arguments, const char* op) {
  const Buffer buffer = buffer_of(workspace, op, "workspace");
  const Stream stream = current_stream(buffer.device);
  const nb::gil_scoped_release unlocked;
  return operation(arguments, buffer, stream);
}

template <class Result, class Arguments>
Result run(Result (*operation)(const Arguments&, const Buffer&, Stream), const Arguments& arguments,
           nb::handle like, const char* op) {
  return run_in(workspace_for(arguments, like, op), operation, arguments, op);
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

void conv(nb::handle input, nb::handle weight, nb::handle bias, nb::handle output,
          const nb::list& neighbours, const nb::list& orders, bool mirrored, bool implicit) {
  const char* op = "sparse_conv";
  const std::vector<SparseTable> tables = tables_of(neighbours, orders, op);
  const SparseConv arguments{
      .route = {.tables = tables, .mirrored = mirrored, .implicit = implicit},
      .input = view_of(input, op, "features"),
      .weight = view_of(weight, op, "weight"),
      .bias = buffer_of(bias, op, "bias"),
      .output = view_of(output, op, "output")};
  run(sparse_conv, arguments, input, op);
}

void weight_gradient(nb::handle input, nb::handle grad_output, nb::handle grad_weight,
                     const nb::list& neighbours, const nb::list& orders, bool mirrored,
                     bool implicit) {
  const char* op = "sparse_conv_weight_gradient";
  const std::vector<SparseTable> tables = tables_of(neighbours, orders, op);
  const SparseWeightGradient arguments{
      .route = {.tables = tables, .mirrored = mirrored, .implicit = implicit},
      .input = view_of(input, op, "features"),
      .grad_output = view_of(grad_output, op, "grad_output"),
      .grad_weight = view_of(grad_weight, op, "grad_weight")};
  run(sparse_conv_weight_gradient, arguments, input, op);
}

void bias_gradient(nb::handle grad_output, nb::handle grad_bias) {
  const char* op = "sparse_conv_bias_gradient";
  const SparseBiasGradient arguments{.grad_output = view_of(grad_output, op, "grad_output"),
                                     .grad_bias = buffer_of(grad_bias, op, "grad_bias")};
  run(sparse_conv_bias_gradient, arguments, grad_output, op);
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
  module.def("sparse_conv", &conv, value, value, optional, value, value, value, value, value);
  module.def("sparse_conv_weight_gradient", &weight_gradient);
  module.def("sparse_conv_bias_gradient", &bias_gradient);
}

}  // namespace pumice::bindings
