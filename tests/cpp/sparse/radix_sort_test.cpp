#include "sparse/radix_sort.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

namespace pumice {
namespace {

void check_sort(std::int64_t count, std::int64_t largest) {
  std::mt19937_64 draw(count);
  std::vector<std::int64_t> given(count);
  std::ranges::generate(
      given, [&] { return std::uniform_int_distribution<std::int64_t>(0, largest)(draw); });
  std::vector<std::int32_t> rows(count);
  std::iota(rows.begin(), rows.end(), 0);
  std::vector<std::int32_t> expected = rows;
  std::sort(expected.begin(), expected.end(),
            [&](int a, int b) { return std::pair(given[a], a) < std::pair(given[b], b); });

  std::vector<std::int64_t> keys = given;
  std::vector<std::int64_t> spare_keys(count);
  std::vector<std::int32_t> spare_rows(count);
  radix_sort({.keys = keys.data(), .rows = rows.data()},
             {.keys = spare_keys.data(), .rows = spare_rows.data()}, count, largest);
  std::ranges::sort(given);
  EXPECT_TRUE(rows == expected && keys == given) << count << " keys up to " << largest;
}

TEST(RadixSort, IsStableForAnyNumberOfPasses) {
  for (const std::int64_t largest :
       {0L, 1L, 2047L, 2048L, 1L << 32, std::numeric_limits<std::int64_t>::max()}) {
    for (const std::int64_t count : {0, 1, 2, 500}) check_sort(count, largest);
  }
}

TEST(RadixSort, IsStableAcrossThreads) { check_sort(40000, 5000); }

}  // namespace
}  // namespace pumice
