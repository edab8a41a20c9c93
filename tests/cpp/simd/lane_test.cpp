// The element-wise operations, by lane and by vector, against plain scalar code.
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "operations.h"
#include "support/backends.h"
#include "support/floats.h"

namespace pumice {
namespace {

using Limits = std::numeric_limits<float>;
using Operands = std::array<float, 3>;

std::int32_t integer(float x) { return std::bit_cast<std::int32_t>(x); }
float pattern(std::int32_t x) { return std::bit_cast<float>(x); }

// Every triple of special values, then arbitrary patterns, then values of like size.
std::vector<Operands> mixed_operands() {
  std::vector<float> special;
  for (const float x : {0.0F, 1.0F, 1.5F, Limits::denorm_min(), Limits::min(), Limits::max(),
                        Limits::infinity(), pattern(0x7FFFFFFF)}) {
    special.insert(special.end(), {x, -x});
  }
  std::vector<Operands> operands;
  for (const float a : special) {
    for (const float b : special) {
      for (const float c : special) operands.push_back({c, b, a});
    }
  }
  std::mt19937 random(1);
  const auto any = [&] { return pattern(static_cast<std::int32_t>(random())); };
  const auto moderate = [&] { return std::uniform_real_distribution(-300.0F, 300.0F)(random); };
  for (int i = 0; i < 2048; ++i) operands.push_back({any(), any(), any()});
  for (int i = 0; i < 2048; ++i) operands.push_back({moderate(), moderate(), moderate()});
  return operands;
}

template <class Check>
void for_each_form(LaneOperation operation, const std::vector<Operands>& operands,
                   const Check& check) {
  // Whole vectors, from the second element so that none is aligned.
  const std::size_t count = (operands.size() + 15) / 16 * 16;
  std::array<std::vector<float>, 3> columns;
  for (std::size_t k = 0; k < 3; ++k) {
    columns[k].resize(count + 1);
    for (std::size_t i = 0; i < count; ++i) columns[k][i + 1] = operands[i % operands.size()][k];
  }
  test::for_each_instruction_set([&](Backend backend) {
    for (const bool by_vector : {false, true}) {
      SCOPED_TRACE(by_vector ? "by vector" : "by lane");
      std::vector<float> result(count + 1);
      const auto apply = PUMICE_CPU_KERNEL(backend, apply_to_lanes);
      apply({operation, by_vector, &columns[0][1], &columns[1][1], &columns[2][1], &result[1],
             static_cast<int>(count)});
      check(std::span(result).subspan(1, operands.size()));
    }
  });
}

void expect_floats(LaneOperation operation, const std::vector<Operands>& operands,
                   float (*reference)(float a, float b, float c)) {
  std::vector<float> expected;
  expected.reserve(operands.size());
  for (const auto [a, b, c] : operands) expected.push_back(reference(a, b, c));
  for_each_form(operation, operands, [&](std::span<const float> result) {
    EXPECT_TRUE(test::same_floats(result, expected));
  });
}

void expect_integers(LaneOperation operation, const std::vector<Operands>& operands,
                     std::int32_t (*reference)(float a, float b)) {
  for_each_form(operation, operands, [&](std::span<const float> result) {
    for (std::size_t i = 0; i < result.size(); ++i) {
      ASSERT_EQ(integer(result[i]), reference(operands[i][0], operands[i][1])) << "element " << i;
    }
  });
}

TEST(SimdLanes, DivisionAndSquareRootAreExactlyRounded) {
  expect_floats(LaneOperation::divide, mixed_operands(),
                [](float a, float b, float) { return a / b; });
  expect_floats(LaneOperation::sqrt, mixed_operands(),
                [](float a, float, float) { return std::sqrt(a); });
}

TEST(SimdLanes, AProductAndASumAreNeverFused) {
  expect_floats(LaneOperation::multiply_then_add, mixed_operands(), [](float a, float b, float c) {
    const volatile float product = a * b;
    return product + c;
  });
}

TEST(SimdLanes, FmaRoundsOnce) {
  std::vector<Operands> operands = mixed_operands();
  // These sums miss a tie by less than a double can show. The last is subnormal.
  for (const auto [a, b, c] : {Operands{1 + 0x1p-12F, 1 + 0x1p-12F, 0x1p-80F},
                               {1.5F, 1 + 0x1p-23F, -0x1p-80F},
                               {1 + 0x1p-23F, 0x1p-24F - 0x1p-47F, 1 + 0x1p-23F},
                               {0x1.000002p-75F, 0x1.fffffcp-76F, 0x1p-130F + 0x1p-149F}}) {
    operands.insert(operands.end(), {{a, b, c}, {-a, b, -c}, {a, b, -c}});
  }
  expect_floats(LaneOperation::fma, operands,
                [](float a, float b, float c) { return std::fma(a, b, c); });
}

TEST(SimdLanes, MinAndMaxGiveTheSecondOperandForNanOrEquality) {
  expect_floats(LaneOperation::min, mixed_operands(),
                [](float a, float b, float) { return std::isless(a, b) ? a : b; });
  expect_floats(LaneOperation::max, mixed_operands(),
                [](float a, float b, float) { return std::isgreater(a, b) ? a : b; });
}

TEST(SimdLanes, SignsAreClearedAndCopied) {
  expect_floats(LaneOperation::abs, mixed_operands(),
                [](float a, float, float) { return std::fabs(a); });
  expect_floats(LaneOperation::with_sign_bit_of, mixed_operands(),
                [](float a, float b, float) { return std::copysign(a, b); });
  expect_integers(LaneOperation::magnitude_bits, mixed_operands(),
                  [](float a, float) { return integer(std::fabs(a)); });
}

TEST(SimdLanes, SelectFollowsAComparison) {
  expect_floats(LaneOperation::select_less, mixed_operands(),
                [](float a, float b, float c) { return a < b ? c : a; });
}

TEST(SimdLanes, BroadcastKeepsEveryValue) {
  for (const float x : {0.0F, -0.0F, -2.5F, Limits::denorm_min(), Limits::infinity()}) {
    expect_floats(LaneOperation::broadcast_first, std::vector(16, Operands{x}),
                  [](float a, float, float) { return a; });
  }
}

TEST(SimdLanes, ConvertsBetweenIntegersAndFloats) {
  std::vector<Operands> operands = mixed_operands();
  expect_floats(LaneOperation::to_float, operands,
                [](float a, float, float) { return static_cast<float>(integer(a)); });
  std::erase_if(operands, [](const Operands& x) { return !(std::fabs(x[0]) < 0x1p31F); });
  expect_integers(LaneOperation::truncate, operands,
                  [](float a, float) { return static_cast<std::int32_t>(a); });
}

TEST(SimdLanes, IntegerMinAndMaxAreSigned) {
  expect_integers(LaneOperation::integer_min, mixed_operands(),
                  [](float a, float b) { return std::min(integer(a), integer(b)); });
  expect_integers(LaneOperation::integer_max, mixed_operands(),
                  [](float a, float b) { return std::max(integer(a), integer(b)); });
}

TEST(SimdLanes, WithSignOfNegatesForANegativeSign) {
  std::vector<Operands> operands = mixed_operands();
  for (auto& [magnitude, sign, unused] : operands) {
    magnitude = integer(sign) == 0 ? 0 : std::fabs(magnitude);
  }
  expect_integers(LaneOperation::with_sign_of, operands,
                  [](float a, float b) { return std::signbit(b) ? -integer(a) : integer(a); });
}

TEST(SimdLanes, GatherLooksUpEachLane) {
  std::vector<Operands> operands(256);
  for (int i = 0; i < 256; ++i) operands[i] = {pattern(i * i * 7 % 251), 0.5F * i};
  expect_floats(LaneOperation::gather, operands,
                [](float a, float, float) { return 0.5F * integer(a); });
}

}  // namespace
}  // namespace pumice
