#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "support/backends.h"
#include "support/errors.h"
#include "support/sparse_rows.h"

namespace pumice::test {
namespace {

// One element of the output, from those `places` of the input. The gradient is 1.
float reduce(Reduction reduction, const Floats& input, const std::vector<std::int64_t>& places,
             Floats& grad_input) {
  const std::int64_t winner =
      std::ranges::max(places, {}, [&](auto place) { return input[place]; });
  if (reduction == Reduction::max) {
    grad_input[winner] = 1;
    return input[winner];
  }
  if (reduction == Reduction::max_or_zero) {
    const float output = std::max(input[winner], 0.0F);
    for (const auto place : places) grad_input[place] = input[place] == output ? 1 : 0;
    return output;
  }
  const float divisor = reduction == Reduction::mean ? places.size() : 1;
  float sum = 0;
  for (const auto place : places) {
    sum += input[place];
    grad_input[place] = 1 / divisor;
  }
  return sum / divisor;
}

Pooled reference(Reduction reduction, const Floats& input, const Integers& group_of,
                 std::int64_t groups, std::int64_t channels) {
  Pooled result{Floats(groups * channels), Floats(input.size())};
  for (std::int64_t at = 0; at < groups * channels; ++at) {
    std::vector<std::int64_t> places;
    for (std::int64_t row = 0; row < std::ssize(group_of); ++row) {
      if (group_of[row] == at / channels) places.push_back((row * channels) + (at % channels));
    }
    if (!places.empty()) result.output[at] = reduce(reduction, input, places, result.grad_input);
  }
  return result;
}

TEST(SparsePool, PoolsLongShortAndEmptyLists) {
  Integers group_of(600, 2);
  for (int row = 0; row < 600; row += 50) group_of[row] = (row % 3) - 1;
  group_of[7] = 4;
  for (const std::int64_t channels : {3, 16, 83}) {
    const Floats input = whole_numbers(600 * channels);
    for (const Reduction reduction :
         {Reduction::sum, Reduction::mean, Reduction::max, Reduction::max_or_zero}) {
      const Pooled expected = reference(reduction, input, group_of, 5, channels);
      for_each_backend([&](Backend) {
        const Pooled actual = pooled(reduction, input, group_of, 5, channels);
        EXPECT_EQ(actual.output, expected.output);
        EXPECT_EQ(actual.grad_input, expected.grad_input);
      });
    }
  }
}

// They have more pieces than CUDA makes room for.
TEST(SparsePool, PoolsLongListsThatOverlap) {
  Floats input = whole_numbers(600);
  Integers members(600);
  std::iota(members.begin(), members.end(), 0);
  Integers spans = {0, 600, 1, 599, 300, 300, 2, 513};
  Floats expected;
  for (std::size_t i = 0; i < spans.size(); i += 2) {
    expected.push_back(std::reduce(&input[spans[i]], &input[spans[i]] + spans[i + 1]));
  }
  for_each_backend([&](Backend) {
    Floats output(4, NAN);
    pool_rows("test", {.input = matrix(buffer(input), 1),
                       .lists = {vector(members), matrix(buffer(spans), 2)},
                       .output = buffer(output)});
    EXPECT_EQ(output, expected);
  });
}

TEST(SparsePool, RefusesWhatWouldLeaveItsMemory) {
  for_each_backend([](Backend) {
    Floats features = {1};
    Floats memory(4, 5);
    Integers indices = {0, 4};
    Integers spans = {1, 2};
    const PoolRows arguments{.input = matrix(buffer(memory), 1),
                             .lists = {vector(indices), matrix(buffer(spans), 2)},
                             .output = buffer(features)};
    EXPECT_EQ(error_from([&] { pool_rows("op", arguments); }),
              "op: expected spans to be within 2 members, got 2 from 1");

    Integers groups = {0, 9, 1, 9, -2};
    TensorView backwards = TensorView::contiguous(&groups.back(), DType::int32, {3});
    backwards.strides[0] = -2;
    Integers members(3);
    EXPECT_EQ(error_from([&] { group_rows("op", backwards, buffer(members), buffer(spans)); }),
              "op: expected a row's group to be at least -1 and below 1, got -2 in row 0");
  });
}

}  // namespace
}  // namespace pumice::test
