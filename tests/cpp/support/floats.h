// Exact comparison of floats.
#pragma once

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <span>

namespace pumice::test {

// The sign of zero counts. A NaN's payload does not, since instruction sets treat it differently.
inline bool same_float(float a, float b) {
  return std::bit_cast<std::uint32_t>(a) == std::bit_cast<std::uint32_t>(b) ||
         (std::isnan(a) && std::isnan(b));
}

// Bochs 2.7 gets VCVTPS2PH wrong: it rounds exact ties away from zero.
inline bool float16_ties_may_round_away() {
  return std::getenv("PUMICE_TEST_UNDER_BOCHS") != nullptr;
}

// Reports only the first difference.
inline testing::AssertionResult same_floats(std::span<const float> actual,
                                            std::span<const float> expected) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure() << actual.size() << " values, not " << expected.size();
  }
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (!same_float(actual[i], expected[i])) {
      return testing::AssertionFailure()
             << "element " << i << " is " << actual[i] << ", not " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace pumice::test
