// A test kernel that evaluates every function of simd/math.h.
#pragma once

#include "core/dispatch.h"

namespace pumice {

struct FunctionValues {
  float *exp, *log, *tanh, *sigmoid, *sigmoid_slope, *normal, *normal_slope;
};

// `count` is a multiple of every vector width.
PUMICE_DECLARE_KERNEL(void evaluate_functions(const float* points, int count,
                                              const FunctionValues& values))

}  // namespace pumice
