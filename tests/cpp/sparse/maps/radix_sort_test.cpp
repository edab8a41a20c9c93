#include "sparse/maps/radix_sort.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <random>
#include <vector>

#include "simt/device.h"
#include "sparse/maps/kernels.h"
#include "sparse/stream_scratch.h"
#include "support/backends.h"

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

  std::vector<std::int64_t> sorted = given;
  std::ranges::sort(sorted);
  test::for_each_backend([&](Backend backend) {
    std::vector<std::int64_t> keys = given;
    std::iota(rows.begin(), rows.end(), 0);
    const KeyedRows items{.keys = keys.data(), .rows = rows.data()};
    if (runs_cuda_kernels(backend)) {
      StreamScratch scratch({});
      PUMICE_DEVICE_KERNEL(backend, sort_keys)(items, {scratch, count, true}, count, largest, {});
    } else {
      std::vector<std::int64_t> spare_keys(count);
      std::vector<std::int32_t> spare_rows(count);
      radix_sort(items, {.keys = spare_keys.data(), .rows = spare_rows.data()}, count, largest);
    }
    EXPECT_TRUE(rows == expected && keys == sorted) << count << " keys up to " << largest;
  });
}

TEST(RadixSort, IsStableForAnyNumberOfPasses) {
  for (const std::int64_t largest :
       {0L, 1L, 2047L, 2048L, 1L << 32, std::numeric_limits<std::int64_t>::max()}) {
    for (const std::int64_t count : {0, 1, 2, 500}) check_sort(count, largest);
  }
}

TEST(RadixSort, IsStableAcrossThreads) {
  check_sort(40000, 5000);
  check_sort(9000, 2047);  // One pass, after which threads copy the result back.
}

#ifdef PUMICE_WITH_SIMT
TEST(PrefixSums, CarryAcrossTilesAndBlocks) {
  const test::ScopedBackend executor(Backend::simt);
  for (const int count : {0, 1, 257, 2048, 13000}) {
    std::vector<std::int32_t> values(count);
    std::ranges::generate(values, [draw = std::minstd_rand()]() mutable { return draw() % 5; });
    std::vector<std::int32_t> expected(count);
    std::exclusive_scan(values.begin(), values.end(), expected.begin(), 0);
    const std::int32_t expected_total = std::reduce(values.begin(), values.end());
    StreamScratch scratch({});
    std::int32_t total = -1;
    simt::prefix_sums(values.data(), count, &total, scratch, {});
    EXPECT_TRUE(values == expected && total == expected_total) << count << " values";
  }
}
#endif

}  // namespace
}  // namespace pumice
