#include "pumice/sparse_ops.h"

#include <nanobind/stl/vector.h>

#include "families.h"
#include "sparse_calls.h"
#include "torch_interop.h"

namespace nb = nanobind;

namespace pumice::bindings {
namespace {

RowLists lists_of(nb::handle members, nb::handle spans, const char* op) {
  return {.members = view_of(members, op, "members"),
          .spans = optional_view_of(spans, op, "spans")};
}

// Of an operator's two overloads, `Call` picks the one that takes a SparseCall.
template <class Result, class... Arguments>
using Call = Result (*)(std::string_view, const Arguments&..., const SparseCall&);

template <class Result = void, class... Arguments>
Result run_rows(std::type_identity_t<Call<Result, Arguments...>> operation, const char* op,
                nb::handle like, const Arguments&... arguments) {
  return run_with_scratch(like, view_of(like, op, "operand").device, [&](const SparseCall& call) {
    return operation(op, arguments..., call);
  });
}

std::int64_t find_voxels(const char* op, nb::handle points, nb::handle batch,
                         const std::vector<double>& origin, const std::vector<double>& size,
                         const std::vector<std::int64_t>& grid, bool in_order_of_appearance,
                         nb::handle voxel_of_point, nb::handle members, nb::handle spans,
                         nb::handle indices) {
  const Voxelize arguments{.points = view_of(points, op, "points"),
                           .batch = buffer_of(batch, op, "batch"),
                           .origin = origin,
                           .size = size,
                           .grid = grid,
                           .in_order_of_appearance = in_order_of_appearance,
                           .voxel_of_point = buffer_of(voxel_of_point, op, "voxel_of_point"),
                           .members = buffer_of(members, op, "members"),
                           .spans = buffer_of(spans, op, "spans"),
                           .indices = buffer_of(indices, op, "indices")};
  return run_rows<std::int64_t>(voxelize, op, points, arguments);
}

void group(const char* op, nb::handle group_of_row, nb::handle members, nb::handle spans) {
  const TensorView groups = view_of(group_of_row, op, "group_of_row");
  run_rows(group_rows, op, group_of_row, groups, buffer_of(members, op, "members"),
           buffer_of(spans, op, "spans"));
}

void pool(const char* op, Reduction reduction, nb::handle input, nb::handle members,
          nb::handle spans, nb::handle output, nb::handle record) {
  const PoolRows arguments{.reduction = reduction,
                           .input = view_of(input, op, "features"),
                           .lists = lists_of(members, spans, op),
                           .output = buffer_of(output, op, "output"),
                           .record = buffer_of(record, op, "record")};
  run_rows(pool_rows, op, input, arguments);
}

void pool_backward(const char* op, Reduction reduction, nb::handle grad_output, nb::handle members,
                   nb::handle record, nb::handle input, nb::handle output, nb::handle grad_input) {
  const PoolRowsBackward arguments{.reduction = reduction,
                                   .grad_output = view_of(grad_output, op, "grad_output"),
                                   .lists = lists_of(members, nb::none(), op),
                                   .record = buffer_of(record, op, "record"),
                                   .input = buffer_of(input, op, "input"),
                                   .output = buffer_of(output, op, "output"),
                                   .grad_input = buffer_of(grad_input, op, "grad_input")};
  run_rows(pool_rows_backward, op, grad_output, arguments);
}

void gather(const char* op, nb::handle input, nb::handle members, nb::handle spans,
            nb::handle filler, nb::handle output) {
  const TensorView source = view_of(input, op, "features");
  run_rows(gather_rows, op, input, source, lists_of(members, spans, op),
           buffer_of(filler, op, "filler"), view_of(output, op, "output"));
}

void to_dense(const char* op, nb::handle features, nb::handle indices, nb::handle dense) {
  const TensorView cells = view_of(dense, op, "dense");
  run_rows(scatter_to_dense, op, dense, buffer_of(features, op, "features"),
           buffer_of(indices, op, "indices"), cells);
}

void from_dense(const char* op, nb::handle dense, nb::handle indices, nb::handle features) {
  const TensorView cells = view_of(dense, op, "dense");
  run_rows(gather_from_dense, op, dense, cells, buffer_of(indices, op, "indices"),
           buffer_of(features, op, "features"));
}

void active_cells(const char* op, nb::handle dense, nb::handle active) {
  const TensorView cells = view_of(dense, op, "dense");
  const Buffer flags = buffer_of(active, op, "active");
  run_on(cells.device, find_active_cells, op, cells, flags);
}

}  // namespace

void bind_sparse_ops(nb::module_& module) {
  nb::enum_<Reduction>(module, "Reduction")
      .value("sum", Reduction::sum)
      .value("mean", Reduction::mean)
      .value("max", Reduction::max)
      .value("max_or_zero", Reduction::max_or_zero);
  const auto optional = nb::arg().none();
  const auto value = nb::arg();
  module.def("voxelize", &find_voxels, value, value, optional, value, value, value, value, value,
             value, value, value);
  module.def("group_rows", &group);
  module.def("pool_rows", &pool, value, value, value, value, optional, value, optional);
  module.def("pool_rows_backward", &pool_backward, value, value, value, value, optional, optional,
             optional, value);
  module.def("gather_rows", &gather, value, value, value, optional, value, value);
  module.def("scatter_to_dense", &to_dense);
  module.def("gather_from_dense", &from_dense);
  module.def("find_active_cells", &active_cells);
}

}  // namespace pumice::bindings
