// The operations that cross lanes or change their width, against plain scalar code.
#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>
#include <random>
#include <vector>

#include "operations.h"
#include "support/backends.h"

namespace pumice {
namespace {

int lanes_of(Backend backend) { return PUMICE_CPU_KERNEL(backend, describe_target)().lanes; }

// Neither side is aligned, the input ends with its allocation, and the output is fenced.
template <class To, class From>
std::vector<To> apply(Backend backend, VectorOperation operation, const std::vector<From>& input,
                      std::size_t result_count) {
  constexpr To fence = 77;
  std::vector<From> from(input.size() + 1);
  std::ranges::copy(input, from.begin() + 1);
  std::vector<To> to(1 + result_count + 64, fence);
  PUMICE_CPU_KERNEL(backend, apply_to_vector)(operation, &from[1], &to[1]);
  const auto end = to.begin() + 1 + result_count;
  EXPECT_EQ(to.front(), fence);
  EXPECT_EQ(std::count(end, to.end(), fence), 64);
  return {to.begin() + 1, end};
}

// Checks `operation` on `vectors` vectors at a time of random values of every size.
template <class To, class From>
void expect_conversion(VectorOperation operation, int vectors, To (*reference)(From)) {
  test::for_each_instruction_set([&](Backend backend) {
    std::mt19937 random(1);
    std::vector<From> input(static_cast<std::size_t>(vectors) * lanes_of(backend));
    std::vector<To> expected(input.size());
    for (std::size_t done = 0; done < 8192; done += input.size()) {
      for (From& x : input) {
        const auto bits = static_cast<std::int32_t>(random());
        x = static_cast<From>(bits >> (random() % 32));
      }
      std::ranges::transform(input, expected.begin(), reference);
      ASSERT_EQ(apply<To>(backend, operation, input, input.size()), expected);
    }
  });
}

template <class Byte>
Byte saturated(std::int32_t x) {
  using Limits = std::numeric_limits<Byte>;
  return static_cast<Byte>(std::clamp<std::int32_t>(x, Limits::min(), Limits::max()));
}

TEST(SimdVectors, EachBackEndRunsItsOwnCopy) {
  const std::map<std::string, int> widths{{"scalar", 1}, {"neon", 4}, {"avx2", 8}, {"avx512", 16}};
  for (const Backend backend : cpu_backends()) {
    if (runs_cuda_kernels(backend)) continue;
    const TargetDescription target = PUMICE_CPU_KERNEL(backend, describe_target)();
    EXPECT_EQ(target.name, to_string(backend));
    EXPECT_EQ(target.lanes, widths.at(to_string(backend)));
  }
}

TEST(SimdVectors, LaneIndicesCountUp) {
  test::for_each_instruction_set([](Backend backend) {
    std::vector<int> expected(lanes_of(backend));
    std::iota(expected.begin(), expected.end(), 0);
    EXPECT_EQ(apply<int>(backend, VectorOperation::lane_indices, expected, expected.size()),
              expected);
  });
}

TEST(SimdVectors, ReduceSumAddsEachLaneOnce) {
  test::for_each_instruction_set([](Backend backend) {
    const int lanes = lanes_of(backend);
    std::vector<float> powers(lanes);
    for (int i = 0; i < lanes; ++i) powers[i] = 1 << i;
    EXPECT_EQ(apply<float>(backend, VectorOperation::reduce_sum, powers, 1)[0], (1 << lanes) - 1);
  });
}

TEST(SimdVectors, ReduceMaxFindsEachLane) {
  test::for_each_instruction_set([](Backend backend) {
    for (int lane = 0; lane < lanes_of(backend); ++lane) {
      for (const int top : {-5, 0, std::numeric_limits<int>::max()}) {
        std::vector<int> input(lanes_of(backend), -6);
        input[lane] = top;
        EXPECT_EQ(apply<int>(backend, VectorOperation::reduce_max, input, 1)[0], top);
      }
    }
  });
}

TEST(SimdVectors, BytesWidenWithTheirSign) {
  expect_conversion(VectorOperation::load_int8, 1, +[](std::int8_t x) { return int{x}; });
  expect_conversion(VectorOperation::load_uint8, 1, +[](std::uint8_t x) { return int{x}; });
}

TEST(SimdVectors, NarrowingSaturatesAndKeepsTheOrder) {
  expect_conversion(VectorOperation::store_int8, 4, saturated<std::int8_t>);
  expect_conversion(VectorOperation::store_uint8, 4, saturated<std::uint8_t>);
}

TEST(SimdVectors, HighHalvesMoveUnchanged) {
  expect_conversion(
      VectorOperation::load_high_halves, 1,
      +[](std::uint16_t x) { return std::uint32_t{x} << 16; });
  expect_conversion(
      VectorOperation::store_high_halves, 1,
      +[](std::uint32_t x) { return static_cast<std::uint16_t>(x >> 16); });
}

TEST(SimdVectors, AnySetOfLanesIsKeptInOrder) {
  test::for_each_instruction_set([](Backend backend) {
    const int lanes = lanes_of(backend);
    for (int set = 0; set < 1 << lanes; set += lanes > 8 ? 51 : 1) {
      std::vector<int> input(lanes);
      std::vector<int> expected{0};
      for (int lane = 0; lane < lanes; ++lane) {
        const bool kept = ((set >> lane) & 1) != 0;
        const int too_large = lane % 2 == 0 ? -1 : 100;
        input[lane] = kept ? 99 - lane : too_large;
        if (kept) expected.push_back(input[lane]);
      }
      expected[0] = static_cast<int>(expected.size()) - 1;
      std::vector<int> actual(1 + lanes);
      PUMICE_CPU_KERNEL(backend, apply_to_vector)(VectorOperation::keep_below_100, input.data(),
                                                  actual.data());
      actual.resize(expected.size());
      ASSERT_EQ(actual, expected) << set;
    }
  });
}

TEST(SimdVectors, ColumnsMoveWithoutTheirNeighbours) {
  test::for_each_instruction_set([](Backend backend) {
    const auto lanes = static_cast<std::size_t>(lanes_of(backend));
    std::vector<float> matrix(lanes * column_stride, -1);
    std::vector<float> columns(4 * lanes);
    for (std::size_t i = 0; i < columns.size(); ++i) {
      columns[i] = matrix[(i % lanes * column_stride) + (i / lanes)] = static_cast<float>(i);
    }
    const auto run = PUMICE_CPU_KERNEL(backend, apply_to_vector);
    std::vector<float> loaded(columns.size());
    run(VectorOperation::load_columns, matrix.data(), loaded.data());
    EXPECT_EQ(loaded, columns);
    std::vector<float> stored(matrix.size(), -1);
    run(VectorOperation::store_columns, columns.data(), stored.data());
    EXPECT_EQ(stored, matrix);
  });
}

}  // namespace
}  // namespace pumice
