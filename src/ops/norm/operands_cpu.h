// What the CPU's forward and backward passes share.
#pragma once

#include "ops/norm/formulas.h"
#include "ops/norm/kernels.h"
#include "rows/sweeps.h"

namespace pumice::PUMICE_TARGET {

// Narrow rows are taken several at a time, so that their square roots and divisions overlap.
constexpr std::int64_t largest_batch = 16;
PUMICE_INLINE std::int64_t batch_rows(std::int64_t width) {
  return smaller(ceil_div(512, width), largest_batch);
}

// A weight or bias as floats: its own memory if it is float32, else a copy in `scratch`, which is
// filled with `absent` if there is none.
float* widened(const rows::Operand& parameter, std::int64_t width, float absent, float* scratch);

void advise_output(const rows::Operand& output, std::int64_t count);

}  // namespace pumice::PUMICE_TARGET
