#include "pumice/cross_entropy.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "core/buffers.h"
#include "support/arrays.h"
#include "support/backends.h"

namespace pumice {
namespace {

using test::Array;
using test::Values;

constexpr std::int64_t tokens = 3;
constexpr double scale = 1.5;

struct Reference {
  std::int64_t words;
  double cap;
  Values logits = test::draw(tokens * words, 1);
  Values weights = test::draw(words, 2, 1);
  Values factors = test::draw(tokens * 3, 3, 1);
  std::vector<std::int64_t> targets{0, words - 1, std::numeric_limits<std::int64_t>::min()};
  Values softmax_statistics, weighted_sums, grad;

  void add_token(std::int64_t token) {
    Values z;
    for (std::int64_t word = 0; word < words; ++word) {
      const double scaled = logits[(token * words) + word] * scale;
      z.push_back(cap > 0 ? cap * std::tanh(scaled / cap) : scaled);
    }
    const double maximum = std::ranges::max(z);
    double sum = 0;
    weighted_sums.push_back(0);
    for (std::int64_t word = 0; word < words; ++word) {
      sum += std::exp(z[word] - maximum);
      weighted_sums.back() += weights[word] * z[word];
    }
    softmax_statistics.insert(softmax_statistics.end(),
                              {maximum, sum, targets[token] < 0 ? 0 : z[targets[token]]});
    const double* factor = &factors[3 * token];
    for (std::int64_t word = 0; word < words; ++word) {
      const double slope = scale * (cap > 0 ? 1 - std::pow(z[word] / cap, 2) : 1);
      grad.push_back(slope *
                     ((factor[0] * std::exp(z[word] - maximum) / sum) -
                      (word == targets[token] ? factor[1] : 0) - (factor[2] * weights[word])));
    }
  }
};

// Two slices of `width` words, whose gradient replaces them.
void check(double cap, DType dtype, std::int64_t width) {
  Reference exact{2 * width, cap};
  for (std::int64_t token = 0; token < tokens; ++token) exact.add_token(token);
  Array logits(exact.logits, dtype);
  Array weights(exact.weights, DType::float32);
  Array factors(exact.factors, DType::float32);
  Array statistics(4 * tokens, DType::float32);
  const auto slice_from = [&](std::int64_t first) {
    TensorView view = logits.view({tokens, exact.words});
    view.data = part_of(logits.buffer(), first, 0).data;
    view.sizes[1] = width;
    const Buffer targets{exact.targets.data(), tokens, DType::int64};
    return LogitSlice{view, targets, part_of(weights.buffer(), first, width), first, scale, cap};
  };
  const LogitSlice slices[] = {slice_from(0), slice_from(width)};
  for (const LogitSlice& slice : slices) cross_entropy_measure(slice, statistics.buffer());
  for (const LogitSlice& slice : slices) {
    cross_entropy_gradient(slice, statistics.buffer(), factors.buffer(), slice.logits);
  }

  const std::vector<float> found = statistics.floats();
  for (std::int64_t i = 0; i < 3 * tokens; ++i) {
    const double expected = exact.softmax_statistics[i];
    EXPECT_NEAR(found[i + (i / 3)], expected, 1e-6 * std::abs(expected));
  }
  for (std::int64_t token = 0; token < tokens; ++token) {
    EXPECT_NEAR(found[(4 * token) + 3], exact.weighted_sums[token], 1e-6 * exact.words);
  }
  EXPECT_LT(logits.error_from(exact.grad), 1);
}

TEST(CrossEntropy, MatchesDouble) {
  test::for_each_backend([](Backend) {
    for (const double cap : {0.0, 2.5}) {
      test::for_each_dtype_and_width(
          [&](DType dtype, std::int64_t width) { check(cap, dtype, width); });
    }
  });
}

}  // namespace
}  // namespace pumice
