#include "pumice/swiglu.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numbers>

#include "support/arrays.h"
#include "support/backends.h"
#include "support/errors.h"

namespace pumice {
namespace {

using test::Array;
using test::Values;

double activated(Activation activation, double x) {
  if (activation == Activation::silu) return x / (1 + std::exp(-x));
  if (activation == Activation::gelu) return x * std::erfc(-x / std::numbers::sqrt2) / 2;
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + (0.044715 * x * x * x)))) / 2;
}

// `gate` and `up` are the halves of one matrix.
void check(Activation activation, DType dtype, std::int64_t width) {
  const std::int64_t rows = 3;
  const Values both = test::draw(rows * 2 * width, 1);
  const Values grad = test::draw(rows * width, 2);
  Values output;
  Values grad_gate;
  Values grad_up;
  for (std::int64_t i = 0; i < rows * width; ++i) {
    const double x = both[i + (i / width * width)];
    const double up = both[i + (i / width * width) + width];
    const double slope = (activated(activation, x + 1e-5) - activated(activation, x - 1e-5)) / 2e-5;
    output.push_back(activated(activation, x) * up);
    grad_gate.push_back(grad[i] * up * slope);
    grad_up.push_back(grad[i] * activated(activation, x));
  }

  Array inputs(both, dtype);
  TensorView gate = inputs.view({rows, 2 * width});
  gate.sizes[1] = width;
  TensorView up = gate;
  up.data = static_cast<char*>(gate.data) + (width * size_of(dtype));
  Array grad_output(grad, dtype);
  std::vector<Array> results(3, Array(rows * width, dtype));
  swiglu_forward({activation, gate, up, results[0].view({rows, width})});
  swiglu_backward({activation, gate, up, grad_output.view({rows, width}),
                   results[1].view({rows, width}), results[2].view({rows, width})});
  EXPECT_LT(results[0].error_from(output), 1);
  EXPECT_LT(results[1].error_from(grad_gate), 1);
  EXPECT_LT(results[2].error_from(grad_up), 1);
}

TEST(Swiglu, MatchesDouble) {
  test::for_each_backend([](Backend) {
    for (const auto activation : {Activation::silu, Activation::gelu, Activation::gelu_tanh}) {
      test::for_each_dtype_and_width(
          [&](DType dtype, std::int64_t width) { check(activation, dtype, width); });
    }
  });
}

TEST(Swiglu, ThreadsShareOneLongRow) {
  const Values values = test::draw(40'001, 3);
  Values expected;
  for (const double x : values) expected.push_back(activated(Activation::silu, x));
  test::for_each_backend([&](Backend) {
    Array gate(values, DType::bfloat16);
    Array output(gate.count(), DType::float32);
    swiglu_forward({.gate = gate.view(), .output = output.view()});
    EXPECT_LT(output.error_from(expected), 1);
  });
}

TEST(Swiglu, RefusesAnOutputOverItsInputOrOfAnotherShape) {
  Array gate(4, DType::float32);
  Array other(3, DType::float32);
  const auto error_for = [&](Array& output) {
    return test::error_from(
        [&] { swiglu_forward({.gate = gate.view(), .output = output.view()}); });
  };
  EXPECT_EQ(error_for(gate),
            "swiglu: expected output to be apart from gate, got overlapping memory");
  EXPECT_EQ(error_for(other), "swiglu: expected output to be of shape [4], got [3]");
}

}  // namespace
}  // namespace pumice
