// The elementary functions against the C library's in double.
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numbers>
#include <random>
#include <vector>

#include "math_kernel.h"
#include "support/backends.h"
#include "support/floats.h"

namespace pumice {
namespace {

using Limits = std::numeric_limits<float>;

enum Function : std::uint8_t { exp, log, tanh, sigmoid, sigmoid_slope, normal, normal_slope };

// Special values and the ends of each range, then arbitrary patterns and moderate values.
std::vector<float> points() {
  std::vector<float> all;
  for (const float x : {0.0F, 1.0F, 0.625F, 86.98F, 87.0F, 87.4F, 88.72283F, 88.72284F, 104.0F,
                        Limits::denorm_min(), Limits::min(), Limits::max(), Limits::infinity(),
                        Limits::quiet_NaN()}) {
    all.insert(all.end(), {x, -x});
  }
  std::mt19937 random(1);
  while (all.size() < 4096)
    all.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(random())));
  for (const float reach : {2.0F, 14.0F, 90.0F}) {
    std::uniform_real_distribution uniform(-reach, reach);
    for (int i = 0; i < 4096; ++i) all.push_back(uniform(random));
  }
  return all;
}

std::vector<float> evaluate(Backend backend, Function function, const std::vector<float>& at) {
  std::array<std::vector<float>, 7> values;
  values.fill(at);
  PUMICE_CPU_KERNEL(backend, evaluate_functions)(
      at.data(), static_cast<int>(at.size()),
      {values[0].data(), values[1].data(), values[2].data(), values[3].data(), values[4].data(),
       values[5].data(), values[6].data()});
  return values.at(function);
}

// `ulps(x)` is the error allowed at x. Results under 2^-125 may be flushed to zero.
template <class Reference, class Ulps>
void expect_accurate(Function function, const Reference& reference, const Ulps& ulps) {
  const std::vector<float> at = points();
  const std::vector<float> values = evaluate(Backend::scalar, function, at);
  for (std::size_t i = 0; i < at.size(); ++i) {
    const double exact = reference(double{at[i]});
    const auto rounded = static_cast<float>(exact);
    if (!std::isfinite(rounded) || exact == 0) {
      ASSERT_TRUE(test::same_float(values[i], rounded)) << values[i] << " at " << at[i];
    } else if (values[i] != 0 || std::abs(exact) >= 0x1p-125) {
      const double ulp = std::ldexp(1, std::max(std::ilogb(exact), -126) - 23);
      ASSERT_LE(std::abs(values[i] - exact) / ulp, ulps(at[i])) << "at " << at[i];
    }
  }
  test::for_each_instruction_set([&](Backend backend) {
    EXPECT_TRUE(test::same_floats(evaluate(backend, function, at), values));
  });
}

auto within(double ulps) {
  return [=](double /*x*/) { return ulps; };
}

TEST(SimdMath, Exp) {
  expect_accurate(exp, [](double x) { return std::exp(x); }, within(2.2));
}

TEST(SimdMath, ExpIsOneAtZeroAndNeverSubnormal) {
  const std::vector<float> values = evaluate(Backend::scalar, exp, points());
  EXPECT_EQ(values[0], 1);
  for (const float value : values) ASSERT_NE(std::fpclassify(value), FP_SUBNORMAL);
}

TEST(SimdMath, Log) {
  expect_accurate(log, [](double x) { return std::log(x); }, within(1.5));
}

TEST(SimdMath, Tanh) {
  expect_accurate(tanh, [](double x) { return std::tanh(x); }, within(2));
}

TEST(SimdMath, SigmoidInBothTails) {
  const auto value = [](double x) { return 1 / (1 + std::exp(-x)); };
  expect_accurate(sigmoid, value, within(5));
  expect_accurate(sigmoid_slope, [&](double x) { return value(x) * value(-x); }, within(7));
}

TEST(SimdMath, NormalDistributionInBothTails) {
  // Half an ulp of x itself moves the result by as much.
  const auto ulps = [](double x) { return 8 + (x * x / 2); };
  const double root = std::numbers::sqrt2;
  expect_accurate(normal, [&](double x) { return std::erfc(-x / root) / 2; }, ulps);
  expect_accurate(
      normal_slope,
      [&](double x) { return std::exp(-x * x / 2) * std::numbers::inv_sqrtpi / root; }, ulps);
}

}  // namespace
}  // namespace pumice
