#include "pumice/attention.h"

#include <gtest/gtest.h>

#include "support/arrays.h"
#include "support/backends.h"
#include "support/errors.h"
#include "support/workspace.h"

namespace pumice {
namespace {

using test::Array;
using test::Values;

constexpr double scale = 0.25;

// Two heads of queries share one of keys. The mask hides every fifth pair and all of query 1.
struct Problem {
  std::int64_t queries, keys, width, value_width;
  bool causal = false;
  std::int64_t window = 0;
  bool masked = false;

  Values query = test::draw(2 * queries * width, 1);
  Values key = test::draw(keys * width, 2);
  Values value = test::draw(keys * value_width, 3);
  Values grad = test::draw(2 * queries * value_width, 4);

  static bool mask_shows(std::int64_t i, std::int64_t j) { return i != 1 && (i + j) % 5 != 3; }

  [[nodiscard]] Values weights_of(std::int64_t row) const {
    const std::int64_t i = row % queries;
    Values weights(keys);
    double sum = 0;
    for (std::int64_t j = 0; j < keys; ++j) {
      if ((causal && j > i) || (window > 0 && std::abs(i - j) >= window)) continue;
      if (masked && !mask_shows(i, j)) continue;
      double score = 0;
      for (std::int64_t d = 0; d < width; ++d)
        score += query[(row * width) + d] * key[(j * width) + d];
      sum += weights[j] = std::exp(scale * score);
    }
    for (double& weight : weights) weight = sum == 0 ? 0 : weight / sum;
    return weights;
  }

  // The output, and the gradients of the query, key and value.
  [[nodiscard]] std::array<Values, 4> expected() const {
    std::array results{Values(grad.size()), Values(query.size()), Values(key.size()),
                       Values(value.size())};
    auto& [output, grad_query, grad_key, grad_value] = results;
    for (std::int64_t row = 0; row < 2 * queries; ++row) {
      const Values weights = weights_of(row);
      Values grad_weights(keys);
      double mean = 0;
      for (std::int64_t at = 0; at < keys * value_width; ++at) {
        const std::int64_t j = at / value_width;
        const std::int64_t place = (row * value_width) + (at % value_width);
        output[place] += weights[j] * value[at];
        grad_value[at] += weights[j] * grad[place];
        grad_weights[j] += grad[place] * value[at];
        mean += weights[j] * grad[place] * value[at];
      }
      for (std::int64_t at = 0; at < keys * width; ++at) {
        const double grad_score = scale * weights[at / width] * (grad_weights[at / width] - mean);
        grad_query[(row * width) + (at % width)] += grad_score * key[at];
        grad_key[at] += grad_score * query[(row * width) + (at % width)];
      }
    }
    return results;
  }

  void check(DType dtype) const {
    std::vector<std::uint8_t> shown(queries * keys);
    for (std::int64_t at = 0; at < queries * keys; ++at) {
      shown[at] = mask_shows(at / keys, at % keys) ? 1 : 0;
    }
    TensorView mask = TensorView::contiguous(shown.data(), DType::uint8, {1, 2, queries, keys});
    mask.strides[1] = 0;
    const std::array<Values, 4> exact = expected();
    test::for_each_instruction_set([&](Backend) {
      std::array given{Array(grad, dtype), Array(query, dtype), Array(key, dtype),
                       Array(value, dtype)};
      std::array results = given;
      const auto view = [&](std::array<Array, 4>& arrays, int i) {
        return arrays.at(i).view(
            {1, i < 2 ? 2 : 1, i < 2 ? queries : keys, i % 3 == 0 ? value_width : width});
      };
      Array statistics(4 * queries, DType::float32);
      const AttentionForward forward{.query = view(given, 1),
                                     .key = view(given, 2),
                                     .value = view(given, 3),
                                     .mask = masked ? std::optional(mask) : std::nullopt,
                                     .scale = scale,
                                     .causal = causal,
                                     .window = window,
                                     .output = view(results, 0),
                                     .statistics = statistics.buffer()};
      test::run_with_workspace(attention_forward, forward);
      test::run_with_workspace(attention_backward,
                               AttentionBackward{forward, view(given, 0), view(results, 1),
                                                 view(results, 2), view(results, 3)});
      for (int i = 0; i < 4; ++i) EXPECT_LT(results.at(i).error_from(exact.at(i)), 1) << i;
    });
  }
};

TEST(Attention, MatchesDoubleInEveryDtype) {
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
    Problem{9, 18, 17, 5}.check(dtype);
  }
}

TEST(Attention, SeveralBlocks) {
  Problem{.queries = 70, .keys = 101, .width = 4, .value_width = 3, .masked = true}.check(
      DType::float32);
  Problem{.queries = 130, .keys = 110, .width = 3, .value_width = 4, .causal = true, .window = 40}
      .check(DType::float32);
}

TEST(Attention, NoKeysOrNoQueries) {
  Problem{3, 0, 4, 4}.check(DType::float32);
  Problem{0, 3, 4, 4}.check(DType::float32);
}

TEST(Attention, RefusesHeadsThatDoNotDivide) {
  Array values(12, DType::float32);
  const AttentionForward arguments{.query = values.view({1, 3, 1, 4}),
                                   .key = values.view({1, 2, 1, 4})};
  EXPECT_NE(test::error_from([&] { workspace_bytes(arguments); }).find("divides 3"),
            std::string::npos);
}

}  // namespace
}  // namespace pumice
