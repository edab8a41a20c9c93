#include "pumice/rope.h"

#include "families.h"
#include "torch_interop.h"

namespace nb = nanobind;

namespace pumice::bindings {
namespace {

void rotate(nb::handle input, nb::handle cos, nb::handle sin, nb::handle output, bool interleaved,
            bool transposed) {
  const char* op = "rope";
  const Rope arguments{.interleaved = interleaved,
                       .transposed = transposed,
                       .input = view_of(input, op, "input"),
                       .cos = view_of(cos, op, "cos"),
                       .sin = view_of(sin, op, "sin"),
                       .output = view_of(output, op, "output")};
  run_on(arguments.input.device, rope, arguments);
}

}  // namespace

void bind_rope(nb::module_& module) {
  const auto tensor = nb::arg().none();
  const auto value = nb::arg();
  module.def("rope", &rotate, tensor, tensor, tensor, tensor, value, value);
}

}  // namespace pumice::bindings
