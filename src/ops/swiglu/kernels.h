// What the gate's kernels receive. pumice/swiglu.h gives the meaning.
#pragma once

#include "core/dispatch.h"
#include "pumice/swiglu.h"
#include "rows/row_set.h"

namespace pumice {

// The operands are gate, up and output.
PUMICE_DECLARE_KERNEL(void run_swiglu_forward(const rows::RowSet& set, Activation activation,
                                              Stream stream))
// The operands are gate, up, grad_output, grad_gate and grad_up.
PUMICE_DECLARE_KERNEL(void run_swiglu_backward(const rows::RowSet& set, Activation activation,
                                               Stream stream))

}  // namespace pumice
