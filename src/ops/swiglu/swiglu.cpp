#include "pumice/swiglu.h"

#include "ops/swiglu/kernels.h"
#include "rows/arguments.h"

namespace pumice {

using rows::Access;

void swiglu_forward(const SwigluForward& arguments, Stream stream) {
  rows::Arguments checked("swiglu", "gate", arguments.gate, stream);
  checked.add("up", arguments.up, Access::read);
  checked.add("output", arguments.output, Access::write);
  PUMICE_KERNEL(backend_for(stream.device), run_swiglu_forward)(checked.row_set(/*join=*/true),
                                                                arguments.activation, stream);
}

void swiglu_backward(const SwigluBackward& arguments, Stream stream) {
  rows::Arguments checked("swiglu_backward", "gate", arguments.gate, stream);
  checked.add("up", arguments.up, Access::read);
  checked.add("grad_output", arguments.grad_output, Access::read);
  checked.add("grad_gate", arguments.grad_gate, Access::write);
  checked.add("grad_up", arguments.grad_up, Access::write);
  PUMICE_KERNEL(backend_for(stream.device), run_swiglu_backward)(checked.row_set(/*join=*/true),
                                                                 arguments.activation, stream);
}

}  // namespace pumice
