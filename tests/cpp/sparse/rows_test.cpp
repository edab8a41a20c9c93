#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "pumice/sparse_ops.h"
#include "sparse/ranges.h"
#include "support/backends.h"
#include "support/errors.h"

namespace pumice::test {
namespace {

using Integers = std::vector<std::int32_t>;
using Floats = std::vector<float>;

Buffer buffer(Integers& values) { return {values.data(), std::ssize(values), DType::int32}; }
Buffer buffer(Floats& values) { return {values.data(), std::ssize(values), DType::float32}; }

TensorView matrix(const Buffer& buffer, std::int64_t columns) {
  return TensorView::contiguous(buffer.data, buffer.dtype, {buffer.count / columns, columns});
}
TensorView vector(Integers& values) {
  return TensorView::contiguous(values.data(), DType::int32, {std::ssize(values)});
}

// Small whole numbers, whose sums are exact in any order and whose maxima tie.
Floats whole_numbers(std::int64_t count) {
  std::mt19937 random(1);
  Floats values(count);
  for (float& value : values) value = static_cast<float>(random() % 41) - 30;
  return values;
}

struct Pooled {
  Floats output;
  Floats grad_input;
};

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

Pooled pooled(Reduction reduction, Floats input, Integers group_of, std::int64_t groups,
              std::int64_t channels) {
  Integers members(group_of.size());
  Integers spans(2 * groups);
  group_rows("test", vector(group_of), buffer(members), buffer(spans));
  Pooled result{Floats(groups * channels, NAN), Floats(input.size(), NAN)};
  Integers record(reduction == Reduction::max ? groups * channels : groups);
  pool_rows("test", {reduction,
                     matrix(buffer(input), channels),
                     {vector(members), matrix(buffer(spans), 2)},
                     buffer(result.output),
                     buffer(record)});
  Floats ones(groups * channels, 1);
  pool_rows_backward("test", {reduction,
                              matrix(buffer(ones), channels),
                              {matrix(buffer(group_of), 1)},
                              buffer(record),
                              buffer(input),
                              buffer(result.output),
                              buffer(result.grad_input)});
  return result;
}

TEST(SparseRows, PoolsLongShortAndEmptyLists) {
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

TEST(SparseRows, VoxelizesInEitherOrder) {
  const Floats pattern = {2.5, 1, 0, 3.9, NAN, 0, 2, 0.5, 3, 0, -0.1, 0, 1e30, 0, 1, 0};
  Floats points;
  for (int i = 0; i < 40; ++i) points.insert(points.end(), pattern.begin(), pattern.end());
  const std::array origin = {0.0, 0.0};
  const std::array size = {1.0, 2.0};
  const std::array<std::int64_t, 3> grid = {1, 3, 2};
  for_each_backend([&](Backend) {
    for (const bool by_appearance : {false, true}) {
      Integers voxel_of(320);
      Integers members(320);
      Integers spans(4);
      Integers indices(6);
      EXPECT_EQ(2, voxelize("test", {matrix(buffer(points), 2),
                                     {},
                                     origin,
                                     size,
                                     grid,
                                     by_appearance,
                                     buffer(voxel_of),
                                     buffer(members),
                                     buffer(spans),
                                     buffer(indices)}));
      EXPECT_EQ(indices,
                by_appearance ? Integers({0, 2, 0, 0, 0, 1}) : Integers({0, 0, 1, 0, 1, 0}));
      EXPECT_EQ(Integers(voxel_of.end() - 8, voxel_of.end()),
                by_appearance ? Integers({0, 1, -1, 0, -1, -1, -1, -1})
                              : Integers({-1, 0, -1, -1, -1, -1, -1, 1}));

      Floats filler = {7, 7};
      Floats padded(2 * 41 * 2);
      gather_rows("test", matrix(buffer(points), 2), {vector(members), matrix(buffer(spans), 2)},
                  buffer(filler),
                  TensorView::contiguous(padded.data(), DType::float32, {2, 41, 2}));
      EXPECT_EQ(Floats(padded.end() - 4, padded.end()),
                by_appearance ? Floats({0, 3.9, 7, 7}) : Floats({1, 0, 7, 7}));
    }
  });
}

TEST(SparseRows, GoesToDenseAndBackInBothLayouts) {
  Integers indices = {1, 1099, 0, 5, 1, 0};
  Floats features = whole_numbers(3 * 35);
  for_each_backend([&](Backend) {
    for (const bool channels_first : {false, true}) {
      Floats memory(2 * 1100 * 35, NAN);
      TensorView dense = TensorView::contiguous(memory.data(), DType::float32, {2, 1100, 35});
      if (channels_first) dense.strides = {1100 * 35, 1, 1100};
      scatter_to_dense("test", buffer(features), buffer(indices), dense);
      EXPECT_EQ(memory[(5 * dense.strides[1]) + (2 * dense.strides[2])], features[35 + 2]);

      std::vector<std::uint8_t> active(2200, 9);
      std::vector<std::uint8_t> expected(2200);
      expected[5] = expected[1100] = expected[2199] = 1;
      find_active_cells("test", dense, {active.data(), 2200, DType::uint8});
      EXPECT_EQ(active, expected);
      Floats again(features.size());
      gather_from_dense("test", dense, buffer(indices), buffer(again));
      EXPECT_EQ(again, features);
    }
  });
}

TEST(SparseRows, TheLaterOfTwoRowsInACellStays) {
  Integers indices;
  Floats features;
  for (int row = 0; row < 600; ++row) {
    indices.insert(indices.end(), {0, row % 3});
    features.push_back(static_cast<float>(row));
  }
  for_each_backend([&](Backend) {
    // The executor runs successive launches in opposite orders.
    for (int launch = 0; launch < 2; ++launch) {
      Floats memory(4, NAN);
      scatter_to_dense("test", buffer(features), buffer(indices),
                       TensorView::contiguous(memory.data(), DType::float32, {1, 4, 1}));
      EXPECT_EQ(memory, Floats({597, 598, 599, 0}));
    }
  });
}

// They have more pieces than CUDA makes room for.
TEST(SparseRows, PoolsLongListsThatOverlap) {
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

// More than one task's worth.
constexpr int many = range_length + 100;

// Two sweeps down one axis, so each voxel gets two points.
TEST(SparseRows, ThreadsShareManyPoints) {
  Floats points(2 * many);
  for (int i = 0; i < 2 * many; ++i) points[i] = static_cast<float>(many - 1 - (i % many));
  const std::array origin = {-0.5};
  const std::array size = {1.0};
  const std::array<std::int64_t, 2> grid = {1, many};
  for_each_instruction_set([&](Backend) {
    for (const bool by_appearance : {false, true}) {
      Integers voxel_of(2 * many);
      Integers members(2 * many);
      Integers spans(2 * many);
      Integers indices(2 * many);
      ASSERT_EQ(many, voxelize("test", {matrix(buffer(points), 1),
                                        {},
                                        origin,
                                        size,
                                        grid,
                                        by_appearance,
                                        buffer(voxel_of),
                                        buffer(members),
                                        buffer(spans),
                                        buffer(indices)}));
      Floats filler = {-1};
      Floats gathered(2 * many);
      gather_rows("test", matrix(buffer(points), 1), {vector(members), matrix(buffer(spans), 2)},
                  buffer(filler),
                  TensorView::contiguous(gathered.data(), DType::float32, {many, 2, 1}));
      const Pooled sums = pooled(Reduction::sum, points, voxel_of, many, 1);
      for (int voxel = 0; voxel < many; ++voxel) {
        const int cell = by_appearance ? many - 1 - voxel : voxel;
        ASSERT_EQ(indices[(2 * voxel) + 1], cell);
        ASSERT_EQ(gathered[(2 * voxel) + 1], cell);
        ASSERT_EQ(sums.output[voxel], 2 * cell);
      }
      EXPECT_EQ(sums.grad_input, Floats(2 * many, 1));
    }
  });
}

TEST(SparseRows, ThreadsShareManyCells) {
  Integers indices;
  for (int row = 0; row < many; ++row) indices.insert(indices.end(), {0, many - 1 - row});
  Floats features = whole_numbers(many);
  for_each_instruction_set([&](Backend) {
    Floats memory(many, NAN);
    const TensorView dense = TensorView::contiguous(memory.data(), DType::float32, {1, many, 1});
    scatter_to_dense("test", buffer(features), buffer(indices), dense);
    EXPECT_EQ(memory, Floats(features.rbegin(), features.rend()));
    Floats again(many);
    gather_from_dense("test", dense, buffer(indices), buffer(again));
    EXPECT_EQ(again, features);
  });
}

TEST(SparseRows, RefusesWhatWouldLeaveItsMemory) {
  for_each_backend([](Backend) {
    Floats features = {1};
    Floats memory(4, 5);
    Integers indices = {0, 4};
    const TensorView dense = TensorView::contiguous(memory.data(), DType::float32, {1, 4, 1});
    EXPECT_EQ(error_from([&] { scatter_to_dense("op", buffer(features), buffer(indices), dense); }),
              "op: expected indices[0, 1] to be at least 0 and below 4, got 4");
    EXPECT_EQ(memory, Floats(4, 5));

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
