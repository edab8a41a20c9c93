#include "pumice/sparse_conv.h"

#include <vector>

#include "families.h"
#include "pumice/error.h"
#include "simt/executor/tally.h"
#include "sparse_calls.h"
#include "torch_interop.h"

namespace nb = nanobind;

namespace pumice::bindings {
namespace {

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

void conv(nb::handle input, nb::handle weight, nb::handle bias, nb::handle output,
          const nb::list& neighbours, const nb::list& orders, bool mirrored, bool implicit,
          bool allow_tf32, bool relu) {
  const char* op = "sparse_conv";
  const std::vector<SparseTable> tables = tables_of(neighbours, orders, op);
  const SparseConv arguments{
      .route = {.tables = tables, .mirrored = mirrored, .implicit = implicit},
      .input = view_of(input, op, "features"),
      .weight = view_of(weight, op, "weight"),
      .bias = buffer_of(bias, op, "bias"),
      .output = view_of(output, op, "output"),
      .allow_tf32 = allow_tf32,
      .relu = relu};
  run(sparse_conv, arguments, input, op);
}

void weight_gradient(nb::handle input, nb::handle grad_output, nb::handle grad_weight,
                     const nb::list& neighbours, const nb::list& orders, bool mirrored,
                     bool implicit, bool allow_tf32) {
  const char* op = "sparse_conv_weight_gradient";
  const std::vector<SparseTable> tables = tables_of(neighbours, orders, op);
  const SparseWeightGradient arguments{
      .route = {.tables = tables, .mirrored = mirrored, .implicit = implicit},
      .input = view_of(input, op, "features"),
      .grad_output = view_of(grad_output, op, "grad_output"),
      .grad_weight = view_of(grad_weight, op, "grad_weight"),
      .allow_tf32 = allow_tf32};
  run(sparse_conv_weight_gradient, arguments, input, op);
}

void bias_gradient(nb::handle grad_output, nb::handle grad_bias) {
  const char* op = "sparse_conv_bias_gradient";
  const SparseBiasGradient arguments{.grad_output = view_of(grad_output, op, "grad_output"),
                                     .grad_bias = buffer_of(grad_bias, op, "grad_bias")};
  run(sparse_conv_bias_gradient, arguments, grad_output, op);
}

}  // namespace

void bind_sparse_conv(nb::module_& module) {
  const auto optional = nb::arg().none();
  const auto value = nb::arg();
  module.def("sparse_conv", &conv, value, value, optional, value, value, value, value, value, value,
             nb::arg("relu") = false);
  module.def("sparse_conv_weight_gradient", &weight_gradient);
  module.def("sparse_conv_bias_gradient", &bias_gradient);
#ifdef PUMICE_WITH_SIMT
  module.def("simt_multiplications", [] { return simt::executor::multiplications; });
#endif
}

}  // namespace pumice::bindings
