#include "formats/noise.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>

namespace pumice {
namespace {

// Where a value is used, keyed as the optimizers key it.
struct Place {
  std::uint64_t parameter = 0;
  std::uint64_t step = 1;
  std::uint64_t tile = 0;
  std::uint32_t element = 0;

  [[nodiscard]] std::uint32_t noise() const {
    return TileNoise(derive_key(derive_key(0, parameter), step), tile).at(element);
  }
};

// Weights are rounded by the high bits, and codes by the low 22.
double high_part(std::uint32_t noise) { return std::ldexp(noise, -32); }
double low_part(std::uint32_t noise) { return high_part(noise << 10); }

constexpr int samples = 4096;
// 4.5 standard deviations.
constexpr double chance_correlation = 4.5 / 64;

template <class First, class Second>
double correlation(First first, Second second) {
  double sum = 0;
  for (std::uint64_t i = 0; i < samples; ++i) sum += (first(i) - 0.5) * (second(i) - 0.5);
  return 12 * sum / samples;
}

constexpr std::array axes{&Place::parameter, &Place::step, &Place::tile};

Place along(std::uint64_t Place::* axis, std::uint64_t distance, Place from) {
  from.*axis += distance;
  return from;
}

TEST(Noise, IsSplitMix64) {
  // The generator's first outputs from seed 0. Checkpoints resume bit for bit only while these
  // hold.
  EXPECT_EQ(derive_key(0, 0), 0xE220A8397B1DCDAFULL);
  EXPECT_EQ(derive_key(0, 1), 0x6E789E6AA1B965F4ULL);
}

TEST(Noise, IsUniformAcrossStepsTilesAndParameters) {
  for (const auto part : {high_part, low_part}) {
    for (const auto axis : axes) {
      for (const std::uint32_t element : {0, 128, 255}) {
        std::array<int, 32> bins{};
        for (int i = 0; i < samples; ++i) {
          ++bins.at(static_cast<int>(32 * part(along(axis, i, {.element = element}).noise())));
        }
        const double even = samples / 32.0;
        double chi_square = 0;
        for (const int count : bins) chi_square += (count - even) * (count - even) / even;
        EXPECT_LT(chi_square, 70);  // exceeded once in 10,000
      }
    }
  }
}

TEST(Noise, NeighboursAreUncorrelated) {
  const Place origin{.element = 7};
  for (const auto part : {high_part, low_part}) {
    for (const Place other :
         {Place{.parameter = 1, .element = 7}, Place{.step = 2, .element = 7},
          Place{.parameter = 1, .step = 0, .element = 7}, Place{.tile = 1, .element = 7},
          Place{.tile = 1ULL << 32, .element = 7}, Place{.element = 8}, Place{.element = 135}}) {
      for (const auto axis : axes) {
        EXPECT_NEAR(correlation([&](auto i) { return part(along(axis, i, origin).noise()); },
                                [&](auto i) { return part(along(axis, i, other).noise()); }),
                    0, chance_correlation);
      }
    }
  }
}

TEST(Noise, AWeightsBitsAreUncorrelatedWithItsCodes) {
  const auto at = [](std::uint64_t step) { return Place{.step = step, .element = 3}.noise(); };
  EXPECT_NEAR(correlation([&](auto i) { return high_part(at(i)); },
                          [&](auto i) { return low_part(at(i)); }),
              0, chance_correlation);
}

}  // namespace
}  // namespace pumice
