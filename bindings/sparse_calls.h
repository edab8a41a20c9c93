// What the bindings of the sparse maps and of the convolution share.
#pragma once

#include "core/portable.h"
#include "pumice/sparse.h"
#include "torch_interop.h"

namespace pumice::bindings {

inline SparseTable table_of(nanobind::handle neighbours, nanobind::handle order, const char* op) {
  return {.taps = view_of(neighbours, op, "neighbours").sizes[0],
          .neighbours = buffer_of(neighbours, op, "neighbours"),
          .order = buffer_of(order, op, "order")};
}

// The workspace is a tensor made by `like`, so that torch's allocator ties it to the stream.
template <class Arguments>
nanobind::object workspace_for(const Arguments& arguments, nanobind::handle like, const char* op) {
  const int size = size_of(view_of(like, op, "workspace").dtype);
  return like.attr("new_empty")(ceil_div(workspace_bytes(arguments), size));
}

template <class Result, class Arguments>
Result run_in(const nanobind::object& workspace,
              Result (*operation)(const Arguments&, const Buffer&, Stream),
              const Arguments& arguments, const char* op) {
  const Buffer buffer = buffer_of(workspace, op, "workspace");
  const Stream stream = current_stream(buffer.device);
  const nanobind::gil_scoped_release unlocked;
  return operation(arguments, buffer, stream);
}

template <class Result, class Arguments>
Result run(Result (*operation)(const Arguments&, const Buffer&, Stream), const Arguments& arguments,
           nanobind::handle like, const char* op) {
  return run_in(workspace_for(arguments, like, op), operation, arguments, op);
}

}  // namespace pumice::bindings
