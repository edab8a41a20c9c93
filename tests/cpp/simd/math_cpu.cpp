#include "math_kernel.h"
#include "simd/math.h"

namespace pumice::PUMICE_TARGET {

void evaluate_functions(const float* points, int count, const FunctionValues& values) {
  for (int i = 0; i < count; i += lanes) {
    const Floats x = load(points + i);
    store(values.exp + i, exp(x));
    store(values.log + i, log(x));
    store(values.tanh + i, tanh(x));
    store(values.sigmoid + i, sigmoid(x).value);
    store(values.sigmoid_slope + i, sigmoid(x).slope);
    store(values.normal + i, normal_distribution(x).value);
    store(values.normal_slope + i, normal_distribution(x).slope);
  }
}

}  // namespace pumice::PUMICE_TARGET
