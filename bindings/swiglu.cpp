#include "pumice/swiglu.h"

#include <string_view>

#include "families.h"
#include "pumice/error.h"
#include "torch_interop.h"

namespace nb = nanobind;

namespace pumice::bindings {
namespace {

Activation activation_named(const char* op, std::string_view name) {
  if (name == "silu") return Activation::silu;
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_tanh") return Activation::gelu_tanh;
  throw ArgumentError(op, "activation", "silu, gelu or gelu_tanh", name);
}

void forward(nb::handle gate, nb::handle up, nb::handle output, const char* activation) {
  const char* op = "swiglu";
  const SwigluForward arguments{.activation = activation_named(op, activation),
                                .gate = view_of(gate, op, "gate"),
                                .up = optional_view_of(up, op, "up"),
                                .output = view_of(output, op, "output")};
  run_on(arguments.gate.device, swiglu_forward, arguments);
}

void backward(nb::handle gate, nb::handle up, nb::handle grad_output, nb::handle grad_gate,
              nb::handle grad_up, const char* activation) {
  const char* op = "swiglu_backward";
  const SwigluBackward arguments{.activation = activation_named(op, activation),
                                 .gate = view_of(gate, op, "gate"),
                                 .up = optional_view_of(up, op, "up"),
                                 .grad_output = view_of(grad_output, op, "grad_output"),
                                 .grad_gate = optional_view_of(grad_gate, op, "grad_gate"),
                                 .grad_up = optional_view_of(grad_up, op, "grad_up")};
  run_on(arguments.gate.device, swiglu_backward, arguments);
}

}  // namespace

void bind_swiglu(nb::module_& module) {
  const auto tensor = nb::arg().none();
  const auto value = nb::arg();
  module.def("swiglu_forward", &forward, tensor, tensor, tensor, value);
  module.def("swiglu_backward", &backward, tensor, tensor, tensor, tensor, tensor, value);
}

}  // namespace pumice::bindings
