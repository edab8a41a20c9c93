// Every 16-bit pattern and every gap between two of them, against the formats' definitions.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "floating_kernel.h"
#include "support/backends.h"
#include "support/floats.h"

namespace pumice {
namespace {

using test::same_floats;
using Values = std::vector<float>;
using Patterns = std::vector<std::uint16_t>;
using Noise = std::vector<std::uint32_t>;
using Limits = std::numeric_limits<float>;

// One copy of one format's operations.
struct Codec {
  DType dtype;
  Backend backend;
  bool by_vector;

  template <class To = float, class From>
  [[nodiscard]] std::vector<To> apply(FormatOperation operation, std::vector<From> from,
                                      Noise noise = {}) const {
    const std::size_t count = from.size();
    from.resize((count + 15) / 16 * 16);
    noise.resize(from.size());
    std::vector<To> to(from.size());
    const auto kernel = PUMICE_CPU_KERNEL(backend, apply_format);
    kernel({dtype, operation, by_vector, from.data(), noise.data(), to.data(),
            static_cast<int>(to.size())});
    to.resize(count);
    return to;
  }
};

template <class Body>
void for_each_codec(DType dtype, const Body& body) {
  test::for_each_instruction_set([&](Backend backend) {
    for (const bool by_vector : {false, true}) {
      SCOPED_TRACE(by_vector ? "by vector" : "by lane");
      body(Codec{dtype, backend, by_vector});
    }
  });
}

// Floats that lie strictly between two neighbours in a format.
struct Gaps {
  Values inputs;
  Values inner;
  Values outer;
  Values nearest;
  Values nearest_with_ties_away;

  void add(float input, float low, float high, float closest, bool tie = false) {
    for (const float sign : {1.0F, -1.0F}) {
      inputs.push_back(sign * input);
      inner.push_back(sign * low);
      outer.push_back(sign * high);
      nearest.push_back(sign * closest);
      nearest_with_ties_away.push_back(sign * (tie ? high : closest));
    }
  }
};

class HalfWidthFormat : public testing::TestWithParam<DType> {
 protected:
  HalfWidthFormat() {
    for (int bits = 0; bits < 0x8000; ++bits) {
      const float special = bits == infinity_pattern ? Limits::infinity() : Limits::quiet_NaN();
      value_of[bits] = bits < infinity_pattern ? static_cast<float>(unbounded(bits)) : special;
      value_of[bits + 0x8000] = -value_of[bits];
    }
  }

  // A positive pattern's value, as if the top exponent were like any other.
  [[nodiscard]] double unbounded(int bits) const {
    const int exponent = bits >> mantissa_bits;
    const int significand = (bits % (1 << mantissa_bits)) + (exponent > 0 ? 1 << mantissa_bits : 0);
    return std::ldexp(significand, std::max(exponent, 1) - bias - mantissa_bits);
  }

  [[nodiscard]] Values decoded(const Patterns& patterns) const {
    Values values(patterns.size());
    for (std::size_t i = 0; i < patterns.size(); ++i) values[i] = value_of[patterns[i]];
    return values;
  }

  // In each gap, from zero's to infinity's: the tie, the floats beside it, and both ends.
  [[nodiscard]] Gaps gaps() const {
    Gaps gaps;
    for (int bits = 0; bits < infinity_pattern; ++bits) {
      const float low = value_of[bits];
      const float high = value_of[bits + 1];
      const auto tie = static_cast<float>((unbounded(bits) + unbounded(bits + 1)) / 2);
      gaps.add(std::nextafter(low, high), low, high, low);
      gaps.add(std::nextafter(tie, low), low, high, low);
      gaps.add(tie, low, high, bits % 2 == 0 ? low : high, /*tie=*/true);
      gaps.add(std::nextafter(tie, high), low, high, high);
      gaps.add(std::nextafter(high, low), low, high, high);
    }
    return gaps;
  }

  const int mantissa_bits = GetParam() == DType::float16 ? 10 : 7;
  const int bias = (1 << (14 - mantissa_bits)) - 1;
  const int infinity_pattern = 0x8000 - (1 << mantissa_bits);
  Values value_of = Values(0x10000);
};

INSTANTIATE_TEST_SUITE_P(Floating, HalfWidthFormat,
                         testing::Values(DType::bfloat16, DType::float16),
                         [](const auto& instance) { return to_string(instance.param); });

TEST_P(HalfWidthFormat, TheReferenceKnowsTheLandmarks) {
  const bool half = GetParam() == DType::float16;
  EXPECT_EQ(value_of[1], half ? 0x1p-24F : 0x1p-133F);
  EXPECT_EQ(value_of[half ? 0xC000 + 0x100 : 0xC000 + 0x20], -2.5F);
  EXPECT_EQ(value_of[infinity_pattern - 1], half ? 65504.0F : 0x1.fep127F);
}

TEST_P(HalfWidthFormat, LoadsEveryPattern) {
  Patterns patterns(0x10000);
  std::iota(patterns.begin(), patterns.end(), 0);
  for_each_codec(GetParam(), [&](const Codec& codec) {
    EXPECT_TRUE(same_floats(codec.apply(FormatOperation::load, patterns), value_of));
  });
}

TEST_P(HalfWidthFormat, LeavesEveryValueThatItHolds) {
  for_each_codec(GetParam(), [&](const Codec& codec) {
    EXPECT_TRUE(same_floats(codec.apply(FormatOperation::nearest, value_of), value_of));
    for (const auto store : {FormatOperation::store, FormatOperation::store_exact}) {
      EXPECT_TRUE(same_floats(decoded(codec.apply<std::uint16_t>(store, value_of)), value_of));
    }
    for (const std::uint32_t noise : {0U, 0x80000000U, ~0U}) {
      EXPECT_TRUE(same_floats(
          codec.apply(FormatOperation::stochastic, value_of, Noise(0x10000, noise)), value_of));
    }
  });
}

TEST_P(HalfWidthFormat, RoundsToNearestWithTiesToEven) {
  const Gaps cases = gaps();
  for_each_codec(GetParam(), [&](const Codec& codec) {
    EXPECT_TRUE(same_floats(codec.apply(FormatOperation::nearest, cases.inputs), cases.nearest));
    const Values stored = decoded(codec.apply<std::uint16_t>(FormatOperation::store, cases.inputs));
    const bool emulator_fault = GetParam() == DType::float16 &&
                                test::float16_ties_may_round_away() &&
                                same_floats(stored, cases.nearest_with_ties_away);
    EXPECT_TRUE(same_floats(stored, emulator_fault ? cases.nearest_with_ties_away : cases.nearest));
  });
}

// Rounding by addition could carry a payload into the sign, and truncation could drop it.
TEST_P(HalfWidthFormat, EveryNanPayloadStaysNan) {
  Values nans;
  for (int bit = 0; bit < 23; ++bit) {
    for (const std::uint32_t payload : {1U << bit, (2U << bit) - 1}) {
      nans.push_back(std::bit_cast<float>(0x7F800000U | payload));
      nans.push_back(std::bit_cast<float>(0xFF800000U | payload));
    }
  }
  for_each_codec(GetParam(), [&](const Codec& codec) {
    const Patterns stored = codec.apply<std::uint16_t>(FormatOperation::store, nans);
    EXPECT_TRUE(same_floats(decoded(stored), nans));
    for (const Values& rounded :
         {codec.apply(FormatOperation::nearest, nans),
          codec.apply(FormatOperation::stochastic, nans, Noise(nans.size(), 0)),
          codec.apply(FormatOperation::stochastic, nans, Noise(nans.size(), ~0U))}) {
      const Patterns kept = codec.apply<std::uint16_t>(FormatOperation::store_exact, rounded);
      EXPECT_TRUE(same_floats(decoded(kept), nans));
    }
  });
}

TEST_P(HalfWidthFormat, StochasticRoundingGivesOnlyTheTwoNeighbours) {
  const Gaps cases = gaps();
  const std::size_t count = cases.inputs.size();
  Noise drawn(count);
  std::ranges::generate(drawn, std::mt19937(1));
  for_each_codec(GetParam(), [&](const Codec& codec) {
    for (const Noise& noise : {Noise(count, 0), Noise(count, ~0U), drawn}) {
      const Values rounded = codec.apply(FormatOperation::stochastic, cases.inputs, noise);
      Values neighbours = cases.inner;
      for (std::size_t i = 0; i < count; ++i) {
        if (rounded[i] == cases.outer[i]) neighbours[i] = cases.outer[i];
      }
      EXPECT_TRUE(same_floats(rounded, neighbours));
    }
  });
}

// Only the noise's top 16 bits count, so running through them gives the exact expectation.
TEST_P(HalfWidthFormat, StochasticRoundingIsUnbiased) {
  Noise noise(0x10000);
  for (std::uint32_t i = 0; i < noise.size(); ++i) noise[i] = (i << 16) | (i * 40503 % 0x10000);
  const int smallest_normal = 1 << mantissa_bits;
  const int one = bias << mantissa_bits;
  for_each_codec(GetParam(), [&](const Codec& codec) {
    for (const int bits :
         {0, smallest_normal - 1, smallest_normal, one - 1, infinity_pattern - 2}) {
      const double gap = unbounded(bits + 1) - unbounded(bits);
      // float16 places a subnormal to the nearest 2^-13 of its gap.
      const double tolerance = GetParam() == DType::float16 && bits < smallest_normal ? 0x1p-14 : 0;
      for (const auto [sign, share] : {std::array{1.0, 0.001}, {-1.0, 0.3}, {1.0, 0.999}}) {
        const auto x = static_cast<float>(sign * (unbounded(bits) + (share * gap)));
        const Values rounded = codec.apply(FormatOperation::stochastic, Values(0x10000, x), noise);
        const double mean = std::accumulate(rounded.begin(), rounded.end(), 0.0) / 0x10000;
        EXPECT_LE(std::fabs(mean - x), tolerance * gap) << "at " << x;
      }
    }
  });
}

TEST(Float16, EverythingFrom65536OnIsInfinite) {
  Values inputs;
  Values infinities;
  for (int exponent = 16; exponent < 128; ++exponent) {
    inputs.insert(inputs.end(), {std::ldexp(1.0F, exponent), std::ldexp(-1.7F, exponent)});
    infinities.insert(infinities.end(), {Limits::infinity(), -Limits::infinity()});
  }
  for_each_codec(DType::float16, [&](const Codec& codec) {
    EXPECT_TRUE(same_floats(codec.apply(FormatOperation::nearest, inputs), infinities));
    EXPECT_TRUE(same_floats(codec.apply(FormatOperation::stochastic, inputs), infinities));
    const Patterns stored = codec.apply<std::uint16_t>(FormatOperation::store, inputs);
    EXPECT_TRUE(same_floats(codec.apply(FormatOperation::load, stored), infinities));
  });
}

TEST(Float32, NoOperationChangesAValue) {
  const Values values{-0.0F, 0.1F, Limits::denorm_min(), Limits::lowest(), Limits::quiet_NaN()};
  for_each_codec(DType::float32, [&](const Codec& codec) {
    using enum FormatOperation;
    for (const auto operation : {nearest, stochastic, load, store, store_exact}) {
      EXPECT_TRUE(same_floats(codec.apply(operation, values, Noise(values.size(), ~0U)), values));
    }
  });
}

}  // namespace
}  // namespace pumice
