#include "pumice/norm.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "support/arrays.h"
#include "support/backends.h"
#include "support/errors.h"
#include "support/floats.h"

namespace pumice {
namespace {

using test::Array;
using test::draw;
using test::Values;

template <class Arguments>
void run(void (*operation)(const Arguments&, const Buffer&, Stream), const Arguments& arguments) {
  Array workspace(workspace_bytes(arguments) / 4, DType::float32);
  operation(arguments, workspace.buffer(), {});
}

constexpr double eps = 1e-5;

// A fused residual and its gradients, in double.
struct Reference {
  Values input, residual, weight, bias, grad_output, grad_sum;
  Values output, grad_input, grad_weight, grad_bias;

  Reference(NormKind kind, std::int64_t rows, std::int64_t width)
      : input(draw(rows * width, 1)),
        residual(draw(rows * width, 2, rows % 2 == 0 ? -64 : 32)),  // odd counts have a large mean
        weight(draw(width, 3, 32)),
        bias(draw(width, 4)),
        grad_output(draw(rows * width, 5)),
        grad_sum(draw(rows * width, 6)),
        grad_weight(width),
        grad_bias(width) {
    for (std::int64_t row = 0; row < rows; ++row) add_row(kind == NormKind::layer, row * width);
  }

  void add_row(bool centered, std::int64_t at) {
    const auto width = std::ssize(weight);
    const auto mean_of = [&](const auto& term) {
      double sum = 0;
      for (std::int64_t c = 0; c < width; ++c) sum += term(c);
      return sum / static_cast<double>(width);
    };
    const auto x = [&](std::int64_t c) { return input[at + c] + residual[at + c]; };
    const double mean = centered ? mean_of(x) : 0;
    const double rstd =
        1 / std::sqrt(mean_of([&](std::int64_t c) { return (x(c) - mean) * (x(c) - mean); }) + eps);
    const auto normal = [&](std::int64_t c) { return (x(c) - mean) * rstd; };
    const auto g = [&](std::int64_t c) { return grad_output[at + c] * weight[c]; };
    const double on_ones = centered ? mean_of(g) : 0;
    const double on_normal = mean_of([&](std::int64_t c) { return g(c) * normal(c); });
    for (std::int64_t c = 0; c < width; ++c) {
      output.push_back((normal(c) * weight[c]) + bias[c]);
      grad_input.push_back((rstd * (g(c) - on_ones - (normal(c) * on_normal))) + grad_sum[at + c]);
      grad_weight[c] += grad_output[at + c] * normal(c);
      grad_bias[c] += grad_output[at + c];
    }
  }
};

void check(const Reference& exact, NormKind kind, DType x_type, DType y_type, bool from_output) {
  const auto width = std::ssize(exact.weight);
  const auto count = std::ssize(exact.input);
  Array input(exact.input, x_type);
  Array residual(exact.residual, x_type);
  Array weight(exact.weight, y_type);
  Array bias(exact.bias, y_type);
  Array sum(count, x_type);
  Array output(count, y_type);
  Array mean(count / width, DType::float32);
  Array rstd(count / width, DType::float32);
  const Buffer means = kind == NormKind::layer ? mean.buffer() : Buffer{};
  run(norm_forward, {.kind = kind,
                     .width = width,
                     .input = input.view(),
                     .residual = residual.view(),
                     .weight = weight.buffer(),
                     .bias = bias.buffer(),
                     .output = output.buffer(),
                     .sum = sum.buffer(),
                     .mean = means,
                     .rstd = rstd.buffer()});
  EXPECT_LT(output.error_from(exact.output), 1);

  Array grad_output(exact.grad_output, y_type);
  Array grad_sum(exact.grad_sum, x_type);
  Array grad_input(count, x_type);
  Array grad_weight(Values(width, 1), y_type);
  Array grad_bias(Values(width, 1), y_type);
  run(norm_backward, {.kind = kind,
                      .width = width,
                      .from_output = from_output,
                      .grad_output = grad_output.view(),
                      .grad_sum = grad_sum.view(),
                      .saved = from_output ? output.view() : sum.view(),
                      .weight = weight.buffer(),
                      .bias = bias.buffer(),
                      .mean = from_output ? Buffer{} : means,
                      .rstd = rstd.buffer(),
                      .grad_input = grad_input.buffer(),
                      .grad_weight = grad_weight.buffer(),
                      .grad_bias = grad_bias.buffer()});
  EXPECT_LT(grad_input.error_from(exact.grad_input), 1);
  EXPECT_LT(grad_weight.error_from(exact.grad_weight), 2);
  EXPECT_LT(grad_bias.error_from(exact.grad_bias), 1);
}

constexpr DType floating[] = {DType::float32, DType::bfloat16, DType::float16};

TEST(Norm, MatchesTheReferenceForEveryPairOfDtypes) {
  for (const NormKind kind : {NormKind::layer, NormKind::rms}) {
    for (const auto& [rows, width] : {std::pair{0, 8}, {5, 7}, {18, 56}, {3, 1043}}) {
      const Reference exact(kind, rows, width);
      test::for_each_backend([&](Backend) {
        for (const DType x_type : floating) {
          for (const DType y_type : floating) check(exact, kind, x_type, y_type, false);
          check(exact, kind, x_type, DType::float32, true);
          check(exact, kind, x_type, x_type, true);
        }
      });
    }
  }
}

TEST(Norm, MatchesTheReferenceWhenThreadsShareRowsOrParts) {
  for (const auto& [rows, width] : {std::pair{1, 49160}, {2, 8201}, {1030, 68}}) {
    const Reference exact(NormKind::layer, rows, width);
    test::for_each_backend(
        [&](Backend) { check(exact, NormKind::layer, DType::bfloat16, DType::bfloat16, false); });
  }
}

TEST(Norm, ReadsStridedViewsAndWorksInPlace) {
  test::for_each_backend([](Backend) {
    for (const DType dtype : floating) {
      const Values values = draw(60, 1);
      Values transposed(60);
      for (int i = 0; i < 60; ++i) transposed[(i % 12 * 5) + (i / 12)] = values[i];
      Array plain(values, dtype);
      Array strided(transposed, dtype);
      Array output(60, dtype);
      TensorView view = TensorView::contiguous(strided.buffer().data, dtype, {5, 12});
      view.strides = {1, 5};
      run(norm_forward, {.width = 12, .input = view, .output = output.buffer()});
      run(norm_forward, {.width = 12, .input = plain.view(), .output = plain.buffer()});
      EXPECT_TRUE(test::same_floats(output.floats(), plain.floats()));
      EXPECT_GT(output.error_from(values), 1);
    }
  });
}

TEST(Norm, ThreadsShareThePackingOfAView) {
  constexpr int rows = 520;
  constexpr int width = 64;
  Values values = draw(rows * width, 1);
  Array plain(values, DType::float32);
  std::ranges::reverse(values);
  Array reversed(values, DType::float32);
  TensorView view = reversed.view();
  view.data = static_cast<float*>(view.data) + (values.size() - 1);
  view.strides = {-1};
  test::for_each_instruction_set([&](Backend) {
    Array expected(rows * width, DType::float32);
    Array output(rows * width, DType::float32);
    run(norm_forward, {.width = width, .input = plain.view(), .output = expected.buffer()});
    run(norm_forward, {.width = width, .input = view, .output = output.buffer()});
    EXPECT_TRUE(test::same_floats(output.floats(), expected.floats()));
  });
}

TEST(Norm, RefusesBadArgumentsBeforeWriting) {
  Array input(draw(24, 1), DType::float32);
  Array output(24, DType::float32);
  Array small(3, DType::float32);
  const NormForward good{.width = 8, .input = input.view(), .output = output.buffer()};
  const auto error = [&](const auto& change) {
    NormForward arguments = good;
    change(arguments);
    return test::error_from([&] { run(norm_forward, arguments); });
  };
  EXPECT_EQ(error([](NormForward& a) { a.width = 7; }),
            "layer_norm: expected width to be a divisor of 24 elements, got 7");
  EXPECT_EQ(error([&](NormForward& a) { a.output = small.buffer(); }),
            "layer_norm: expected output to be 24 elements, got 3");
  EXPECT_EQ(error([&](NormForward& a) { a.residual = input.view(); }),
            "layer_norm: expected sum to be present, got nothing");
  EXPECT_EQ(error([&](NormForward& a) { a.rstd = {input.buffer().data, 3}; }),
            "layer_norm: expected rstd to be apart from input, got overlapping memory");
  EXPECT_EQ(error([&](NormForward& a) {
              a.kind = NormKind::rms;
              a.mean = small.buffer();
            }),
            "rms_norm: expected mean to be absent for RMSNorm, got a buffer");
  NormForward strided = good;
  strided.input.strides = {0};
  EXPECT_THROW(norm_forward(strided, {}), ArgumentError);
  EXPECT_TRUE(test::same_floats(output.floats(), std::vector<float>(24)));
}

}  // namespace
}  // namespace pumice
