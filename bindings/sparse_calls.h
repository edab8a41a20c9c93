// What the bindings of the sparse maps and of the convolution share.
#pragma once

#include <vector>

#include "pumice/sparse.h"
#include "sparse/calls.h"
#include "torch_interop.h"

namespace pumice::bindings {

inline SparseTable table_of(nanobind::handle neighbours, nanobind::handle order, const char* op) {
  return {.taps = view_of(neighbours, op, "neighbours").sizes[0],
          .neighbours = buffer_of(neighbours, op, "neighbours"),
          .order = buffer_of(order, op, "order")};
}

template <class Arguments>
nanobind::object workspace_for(const Arguments& arguments, nanobind::handle like, const char* op) {
  const DType dtype = view_of(like, op, "workspace").dtype;
  return new_workspace(like, dtype, workspace_bytes(arguments));
}

template <class Result, class Arguments>
Result run_in(const nanobind::object& workspace,
              Result (*operation)(const Arguments&, const Buffer&, Stream),
              const Arguments& arguments, const char* op) {
  const Buffer buffer = buffer_of(workspace, op, "workspace");
  return run_on(buffer.device, operation, arguments, buffer);
}

template <class Result, class Arguments>
Result run(Result (*operation)(const Arguments&, const Buffer&, Stream), const Arguments& arguments,
           nanobind::handle like, const char* op) {
  return run_in(workspace_for(arguments, like, op), operation, arguments, op);
}

// Scratch memory as tensors made by `like`. It is taken without the GIL, and freed with it.
class TorchScratch final : public Scratch {
 public:
  explicit TorchScratch(nanobind::handle like) : like_(like) {}

 private:
  void* allocate(std::int64_t bytes) override {
    const char* op = "sparse scratch memory";
    const nanobind::gil_scoped_acquire locked;
    tensors_.push_back(new_workspace(like_, view_of(like_, op, "like").dtype, bytes));
    return buffer_of(tensors_.back(), op, "workspace").data;
  }

  nanobind::handle like_;
  std::vector<nanobind::object> tensors_;
};

// Calls `operation(call)` without the GIL. The Python package passes only lists and indices that
// Pumice made, so they are trusted.
template <class Operation>
auto run_with_scratch(nanobind::handle like, Device device, const Operation& operation) {
  TorchScratch scratch(like);
  const SparseCall call{.stream = current_stream(device), .scratch = scratch, .trusted = true};
  const nanobind::gil_scoped_release unlocked;
  return operation(call);
}

}  // namespace pumice::bindings
