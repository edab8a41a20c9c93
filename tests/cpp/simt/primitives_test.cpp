#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <span>

#include "orders.h"

namespace pumice::test {
namespace {

using Primitives = InEachOrder;
PUMICE_RUN_IN_EACH_ORDER(Primitives);

// What five rounds of `x += shuffle_xor(x, mask)` leave in a lane.
template <class T>
T butterfly_sum(std::span<const float> values, int lane) {
  std::array<T, warp_size> sums{};
  std::ranges::copy(values, sums.begin());
  for (int mask = 16; mask > 0; mask /= 2) {
    const auto before = sums;
    for (int i = 0; i < warp_size; ++i) sums[i] += before[i ^ mask];
  }
  return sums[lane];
}

TEST_P(Primitives, CollectivesGiveEveryLaneTheButterflysBits) {
  const Words words = random_floats(2 * collective_threads, 8);
  const auto floats = view_as<float>(words);
  const auto integers = view_as<std::int32_t>(words);
  const auto results = view_as<CollectiveResults>(simt::probe_collectives(words));
  ASSERT_EQ(results.size(), words.size());
  for (int thread = 0; thread < std::ssize(results); ++thread) {
    SCOPED_TRACE(thread);
    const CollectiveResults& got = results[thread];
    const int lane = thread % warp_size;
    const auto warp = std::span(floats).subspan(thread - lane, warp_size);
    std::uint32_t ballot = 0;
    for (int i = 0; i < warp_size; ++i) ballot |= (warp[i] > 0 ? 1U : 0U) << i;
    std::vector<float> warp_sums;
    for (int at = 0; at < collective_threads; at += warp_size) {
      const int first = thread - (thread % collective_threads) + at;
      warp_sums.push_back(butterfly_sum<float>(std::span(floats).subspan(first, warp_size), 0));
    }
    EXPECT_EQ(got.shuffled, warp[((3 * lane) + 1) % warp_size]);
    EXPECT_EQ(got.shuffled_xor, warp[lane ^ 5]);
    EXPECT_EQ(got.warp_sum, butterfly_sum<float>(warp, lane));
    EXPECT_EQ(got.double_sum, butterfly_sum<double>(warp, lane));
    EXPECT_EQ(got.integer_max,
              *std::ranges::max_element(std::span(integers).subspan(thread - lane, warp_size)));
    EXPECT_EQ(got.block_sum, butterfly_sum<float>(warp_sums, lane));
    EXPECT_EQ(got.second_block_sum, -got.block_sum);
    EXPECT_EQ(got.ballot, ballot);
    EXPECT_EQ(got.any, thread / warp_size == 1 ? 1U : 0U);
    EXPECT_EQ(got.neighbour, words[thread ^ 1]);
  }
}

TEST_P(Primitives, ArithmeticIsRoundedOnceAndNotContracted) {
  const Words words = arithmetic_operands();
  const auto floats = view_as<float>(words);
  const auto results = view_as<ArithmeticResults>(simt::probe_arithmetic(words));
  ASSERT_EQ(3 * results.size(), words.size());
  for (std::size_t i = 0; i < results.size(); ++i) {
    const float a = floats[3 * i];
    const float b = floats[(3 * i) + 1];
    const float c = floats[(3 * i) + 2];
    EXPECT_EQ(results[i].root, std::sqrt(std::abs(a)));
    EXPECT_EQ(results[i].quotient, a / b);
    EXPECT_EQ(results[i].fused, std::fma(a, b, c));
    EXPECT_EQ(results[i].unfused, (a * b) + c);
    if (std::abs(a) < 65504) {
      EXPECT_NEAR(results[i].through_half, a, std::max(std::abs(a) * 0x1p-11F, 0x1p-25F));
    }
    EXPECT_NEAR(results[i].through_bfloat, a, std::abs(a) * 0x1p-8F);
  }
}

TEST_P(Primitives, PacksKeepTheirElementsInOrder) {
  const Words words = random_words(1000);
  const auto halves = view_as<std::uint16_t>(words);
  std::vector<std::uint16_t> expected;
  for (const std::size_t size : {2, 4, 8}) {
    for (std::size_t i = 0; i < halves.size(); ++i) expected.push_back(halves[i ^ (size - 1)]);
  }
  EXPECT_EQ(view_as<std::uint16_t>(simt::probe_packs(words)), expected);
}

TEST_P(Primitives, AtomicsCombineAllBlocksIntoClearedMemory) {
  const Words words = random_words(1000);
  std::int32_t most = 0;
  std::int32_t sum = 0;
  for (const std::int32_t value : view_as<std::int32_t>(words)) {
    most = std::max(most, value);
    sum += value & 0xFF;
  }
  EXPECT_EQ(view_as<std::int32_t>(simt::probe_atomics(words)), (std::vector{most, sum, 0}));
}

TEST_P(Primitives, WideAtomicsCombineAllBlocks) {
  const Words words = random_words(1024);
  const auto results = view_as<WideAtomicResults>(simt::probe_wide_atomics(words))[0];
  EXPECT_EQ(results.filled, -1);
  EXPECT_EQ(results.sum, std::accumulate(words.begin(), words.end(), std::int64_t{0}));
  EXPECT_EQ(results.claimed, std::int64_t{1} << 40);
  EXPECT_EQ(results.claims, 1);
}

TEST_P(Primitives, BitsAreCountedLanesMatchedAndPrefixesSummed) {
  const Words words = random_words(collective_threads);
  const auto results = view_as<CountingResults>(simt::probe_counting(words));
  std::int32_t sum = 0;
  for (int i = 0; i < collective_threads; ++i) {
    std::uint32_t match = 0;
    for (int lane = 0; lane < 32; ++lane) {
      match |= (words[(i / 32 * 32) + lane] % 8 == words[i] % 8 ? 1U : 0U) << lane;
    }
    EXPECT_EQ(results[i].match, match);
    EXPECT_EQ(results[i].popcount, std::popcount(words[i]));
    EXPECT_EQ(results[i].lowest_set_bit, std::countr_zero(words[i]));
    EXPECT_EQ(results[i].before, sum);
    sum += static_cast<std::int32_t>(words[i] % 256);
  }
  EXPECT_EQ(results[0].total, sum);
}

TEST_P(Primitives, EveryThreadOfATwoDimensionalGridRuns) {
  EXPECT_EQ(simt::probe_grid(random_words(120)), random_words(120));
}

TEST_P(Primitives, ALaunchAtEveryLimitRuns) {
  const Words words = random_words(parameter_words);
  EXPECT_EQ(simt::probe_limits(words), Words(words.rbegin(), words.rend()));
}

TEST_P(Primitives, KernelsReadPinnedMemory) {
  EXPECT_EQ(simt::probe_pinned_memory(random_words(100)), random_words(100));
}

}  // namespace
}  // namespace pumice::test
