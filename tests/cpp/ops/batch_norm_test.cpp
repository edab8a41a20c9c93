#include "pumice/batch_norm.h"

#include <gtest/gtest.h>

#include <cmath>

#include "support/arrays.h"
#include "support/backends.h"
#include "support/errors.h"

namespace pumice {
namespace {

using test::Array;
using test::Values;

constexpr double eps = 1e-5;
constexpr double momentum = 0.25;

struct Case {
  std::int64_t rows, channels;
  DType dtype;
  bool from_batch, adds;
};

struct Inputs {
  Values input, residual, grad, weight, bias, mean, variance;
};

struct Results {
  Values output, grad_input, grad_residual, grad_weight, grad_bias, mean, variance;
};

Results expected_of(const Case& shape, const Inputs& given) {
  const auto rows = static_cast<double>(shape.rows);
  const Values matrix(given.input.size());
  const Values vector(shape.channels);
  Results expected{matrix, matrix, matrix, vector, vector, given.mean, given.variance};
  for (std::int64_t c = 0; c < shape.channels; ++c) {
    const auto each_row = [&](const auto& body) {
      for (std::int64_t row = 0; row < shape.rows; ++row) body((row * shape.channels) + c);
    };
    double mean = given.mean[c];
    double variance = given.variance[c];
    if (shape.from_batch && shape.rows > 0) {
      mean = variance = 0;
      each_row([&](std::int64_t i) { mean += given.input[i] / rows; });
      each_row([&](std::int64_t i) { variance += std::pow(given.input[i] - mean, 2) / rows; });
      expected.mean[c] += momentum * (mean - given.mean[c]);
      expected.variance[c] += momentum * ((variance * rows / (rows - 1)) - given.variance[c]);
    }
    const double inverse = 1 / std::sqrt(variance + eps);
    const auto normal = [&](std::int64_t i) { return (given.input[i] - mean) * inverse; };
    each_row([&](std::int64_t i) {
      const double sum =
          (normal(i) * given.weight[c]) + given.bias[c] + (shape.adds ? given.residual[i] : 0);
      expected.output[i] = std::max(sum, 0.0);
      expected.grad_residual[i] = sum > 0 ? given.grad[i] : 0;
      expected.grad_bias[c] += expected.grad_residual[i];
      expected.grad_weight[c] += expected.grad_residual[i] * normal(i);
    });
    each_row([&](std::int64_t i) {
      const double trend = (expected.grad_bias[c] + (normal(i) * expected.grad_weight[c])) / rows;
      expected.grad_input[i] =
          (expected.grad_residual[i] - (shape.from_batch ? trend : 0)) * inverse * given.weight[c];
    });
  }
  return expected;
}

// With exactly the scratch that it asks for, filled with NaN.
template <class Arguments>
void run(void (*operation)(const Arguments&, const Buffer&, Stream), const Arguments& arguments) {
  std::vector<std::uint8_t> bytes(workspace_bytes(arguments), 0xFF);
  operation(arguments, {bytes.data(), std::ssize(bytes), DType::uint8}, {});
}

void check(const Case& shape) {
  SCOPED_TRACE(to_string(shape.dtype) + " " + std::to_string(shape.rows) + " x " +
               std::to_string(shape.channels));
  const std::int64_t count = shape.rows * shape.channels;
  Inputs given{test::draw(count, 1),
               test::draw(count, 2),
               test::draw(count, 3, -32),
               test::draw(shape.channels, 4),
               test::draw(shape.channels, 5),
               test::draw(shape.channels, 6),
               test::draw(shape.channels, 7, 8)};
  // No sum is then exactly zero, where rounding would decide the ReLU's gradient.
  for (double& bias : given.bias) bias += 1.0 / 128;
  const Results expected = expected_of(shape, given);

  Array input(given.input, shape.dtype);
  Array residual(given.residual, shape.dtype);
  Array grad(given.grad, shape.dtype);
  Array weight(given.weight, shape.dtype);
  Array bias(given.bias, DType::float32);
  Array mean(given.mean, DType::float32);
  Array variance(given.variance, shape.dtype);
  Array coefficients(4 * shape.channels, DType::float32);
  Array output(count, shape.dtype);
  Array grad_input(count, shape.dtype);
  Array grad_residual(count, shape.dtype);
  Array grad_weight(shape.channels, shape.dtype);
  Array grad_bias(shape.channels, DType::float32);
  const auto only_if = [](bool wanted, Array& array) { return wanted ? array.buffer() : Buffer{}; };

  BatchNormForward forward{
      .rows = shape.rows,
      .channels = shape.channels,
      .statistics = shape.from_batch ? BatchStatistics::batch : BatchStatistics::running,
      .relu = true,
      .eps = eps,
      .momentum = momentum,
      .input = input.buffer(),
      .residual = only_if(shape.adds, residual),
      .weight = weight.buffer(),
      .bias = bias.buffer(),
      .running_mean = mean.buffer(),
      .running_var = variance.buffer(),
      .output = output.buffer(),
      .coefficients = coefficients.buffer(),
      .next_mean = only_if(shape.from_batch, mean),
      .next_var = only_if(shape.from_batch, variance)};
  run(batch_norm_forward, forward);
  run(batch_norm_backward, {.rows = shape.rows,
                            .channels = shape.channels,
                            .batch_statistics = shape.from_batch,
                            .relu = true,
                            .grad_output = grad.buffer(),
                            .input = input.buffer(),
                            .output = only_if(shape.adds, output),
                            .coefficients = coefficients.buffer(),
                            .grad_input = grad_input.buffer(),
                            .grad_residual = only_if(shape.adds, grad_residual),
                            .grad_weight = grad_weight.buffer(),
                            .grad_bias = grad_bias.buffer()});
  EXPECT_LT(output.error_from(expected.output), 1);
  EXPECT_LT(mean.error_from(expected.mean), 1);
  EXPECT_LT(variance.error_from(expected.variance), 1);
  EXPECT_LT(grad_input.error_from(expected.grad_input), 1);
  EXPECT_LT(shape.adds ? grad_residual.error_from(expected.grad_residual) : 0, 1);
  EXPECT_LT(grad_weight.error_from(expected.grad_weight), 1);
  EXPECT_LT(grad_bias.error_from(expected.grad_bias), 1);

  forward.statistics = BatchStatistics::recorded;
  forward.output = forward.input;
  forward.next_mean = forward.next_var = {};
  run(batch_norm_forward, forward);
  EXPECT_EQ(input.floats(), output.floats());
}

TEST(BatchNorm, MatchesDouble) {
  test::for_each_backend([](Backend) {
    int turn = 0;
    for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
      for (const std::int64_t channels : {1, 7, 16, 48, 257, 1028}) {
        check({channels > 100 ? 11 : 301, channels, dtype, turn % 4 != 3, turn % 5 < 2});
        ++turn;
      }
    }
  });
}

TEST(BatchNorm, AddsUpManyTasksOrNone) {
  test::for_each_backend([](Backend) {
    check({2500, 16, DType::float32, true, false});
    check({0, 16, DType::float32, true, false});
  });
}

TEST(BatchNorm, RefusesWhatItCannotCompute) {
  Array input(8, DType::float32);
  Array output(8, DType::float32);
  Array coefficients(32, DType::float32);
  const BatchNormForward one_row{.rows = 1,
                                 .channels = 8,
                                 .input = input.buffer(),
                                 .output = output.buffer(),
                                 .coefficients = coefficients.buffer()};
  const auto error_for = [](const BatchNormForward& arguments) {
    return test::error_from([&] { run(batch_norm_forward, arguments); });
  };
  EXPECT_EQ(error_for(one_row),
            "batch_norm: expected input to be more than 1 value per channel when training, got one "
            "row");
  BatchNormForward arguments = one_row;
  arguments.statistics = BatchStatistics::running;
  EXPECT_EQ(error_for(arguments), "batch_norm: expected running_mean to be present, got nothing");
  arguments.statistics = BatchStatistics::recorded;
  arguments.residual = output.buffer();
  EXPECT_EQ(error_for(arguments),
            "batch_norm: expected output to be apart from residual, got overlapping memory");
}

}  // namespace
}  // namespace pumice
