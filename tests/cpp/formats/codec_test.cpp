#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>
#include <vector>

#include "codec_kernel.h"
#include "levels.h"
#include "support/backends.h"

namespace pumice {
namespace {

using optim::Codec;
using test::Levels;

constexpr int draws = 64;

// Evenly spread in whichever run of bits a codec reads; the first is least and the last greatest.
std::uint32_t spread_noise(int draw) {
  if (draw == draws - 1) return ~0U;
  return (static_cast<std::uint32_t>(draw) << 26) | (static_cast<std::uint32_t>(draw) << 16);
}

// Each value is coded `draws` times.
struct Rounded {
  std::vector<std::int32_t> codes;
  std::vector<float> decoded;
  double scale = 0;

  Rounded(Backend backend, Codec codec, const std::vector<float>& values, float largest)
      : codes(values.size() * draws), decoded(codes.size()) {
    std::vector<float> repeated;
    std::vector<std::uint32_t> noise;
    for (const float value : values) {
      repeated.insert(repeated.end(), draws, value);
      for (int draw = 0; draw < draws; ++draw) noise.push_back(spread_noise(draw));
    }
    scale = PUMICE_CPU_KERNEL(
        backend, round_trip)({codec, largest, repeated.data(), noise.data(), codes.data(),
                              decoded.data(), static_cast<int>(codes.size())});
  }
};

class Codecs : public testing::TestWithParam<Codec> {
 protected:
  Codec codec = GetParam();
  Levels levels{codec};
  bool is_divisor = codec != Codec::tapered_signed && codec != Codec::dynamic_signed;
  int lowest = is_divisor ? levels.zero_code() : levels.first_code;

  // The tapered code's curve is straight only from 2 up.
  [[nodiscard]] bool bends_after(int code) const {
    return codec == Codec::tapered_signed && (code == 1 || code == -2);
  }

  // The point at `share` of the way from each level to the next, with the top level at `largest`.
  [[nodiscard]] std::vector<float> between_levels(double share, double largest) const {
    std::vector<float> values;
    for (int code = lowest; code < levels.last_code(); ++code) {
      const double level = std::lerp(levels.of(code), levels.of(code + 1), share);
      values.push_back(static_cast<float>(level / levels.values.back() * largest));
    }
    return values;
  }
};

INSTANTIATE_TEST_SUITE_P(EightBit, Codecs,
                         testing::Values(Codec::tapered_signed, Codec::dynamic_signed,
                                         Codec::dynamic_unsigned, Codec::dynamic_positive));

TEST_P(Codecs, EveryLevelComesBackAsItself) {
  const std::vector<float> values = between_levels(0, 3);
  test::for_each_instruction_set([&](Backend backend) {
    const Rounded rounded(backend, codec, values, 3);
    for (std::size_t i = 0; i < values.size(); ++i) {
      // Only the most extreme noise can turn a float's rounding error into another code.
      for (std::size_t at = (i * draws) + 1; at + 1 < (i + 1) * draws; ++at) {
        ASSERT_EQ(rounded.codes[at], lowest + static_cast<int>(i));
        ASSERT_NEAR(rounded.decoded[at], values[i], 1e-6 * std::abs(values[i]));
      }
    }
  });
}

TEST_P(Codecs, RoundsToANeighbourWithoutBias) {
  for (const double share : {0.1, 0.5, 0.85}) {
    const std::vector<float> values = between_levels(share, 0.7);
    test::for_each_instruction_set([&](Backend backend) {
      const Rounded rounded(backend, codec, values, 0.7F);
      for (std::size_t i = 0; i < values.size(); ++i) {
        const int below = lowest + static_cast<int>(i);
        int ups = 0;
        for (std::size_t at = i * draws; at < (i + 1) * draws; ++at) {
          const int up = rounded.codes[at] - below;
          ASSERT_TRUE(up == 0 || up == 1) << "code " << rounded.codes[at] << " after " << below;
          ups += up;
        }
        if (is_divisor && below == lowest) {
          ASSERT_EQ(ups, draws) << "a positive divisor became zero";
        } else if (!bends_after(below)) {
          ASSERT_NEAR(ups, share * draws, 1.5) << "after code " << below;
        } else {
          // There it errs away from zero, by at most a sixth of the gap.
          const double outwards = (ups - (share * draws)) * (below < 0 ? -1 : 1);
          ASSERT_GE(outwards, -1.5) << "after code " << below;
          ASSERT_LE(outwards, (draws / 6.0) + 1.5) << "after code " << below;
        }
      }
    });
  }
}

TEST_P(Codecs, HoldsZeroAndTheLargestValueAtAnyScale) {
  for (const float largest :
       {0.0F, FLT_TRUE_MIN, FLT_MIN, 1e-30F, 1e-20F, 0.999F, 1.0F, 1.7F, 1e20F, 3e38F}) {
    SCOPED_TRACE(testing::Message() << "largest " << largest);
    const std::vector<float> values{0, largest, is_divisor ? largest / 3 : -largest,
                                    std::min(largest, FLT_TRUE_MIN)};
    test::for_each_instruction_set([&](Backend backend) {
      const Rounded rounded(backend, codec, values, largest);
      for (std::size_t at = 0; at < rounded.codes.size(); ++at) {
        const float value = values[at / draws];
        const double target = value == 0 ? 0 : value / rounded.scale;
        ASSERT_TRUE(levels.is_neighbour(rounded.codes[at], target, 1e-6 * std::abs(target)))
            << value << " has code " << rounded.codes[at];
        ASSERT_TRUE(std::isfinite(rounded.decoded[at]));
        ASSERT_TRUE(value != 0 || rounded.decoded[at] == 0);
        ASSERT_TRUE(!is_divisor || value == 0 || rounded.codes[at] > lowest) << value;
      }
      if (largest >= 1e-20F) {
        EXPECT_NEAR(rounded.decoded[draws + (draws / 2)] / largest, 1, 1e-6);
      }
    });
  }
}

}  // namespace
}  // namespace pumice
