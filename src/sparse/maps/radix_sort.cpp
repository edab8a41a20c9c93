#include "sparse/maps/radix_sort.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "sparse/ranges.h"

namespace pumice {
namespace {

// More buckets than this would no longer each keep a line in the L2 cache.
constexpr int widest_digit = 11;
constexpr std::int64_t most_ranges = 64;

void sort_by_digit(KeyedRows from, KeyedRows to, std::int64_t count, int shift, int bits) {
  const std::int64_t buckets = std::int64_t{1} << bits;
  const std::int64_t length = std::max(4 * range_length, ceil_div(count, most_ranges));
  const std::int64_t ranges = ceil_div(count, length);
  std::vector<std::int64_t> places(ranges * buckets);
  const auto for_each_key = [&](const auto& visit) {
    parallel_ranges(
        count,
        [&, shift, buckets](std::int64_t begin, std::int64_t end) {
          std::int64_t* own = &places[begin / length * buckets];
          for (std::int64_t i = begin; i < end; ++i) {
            visit(i, own[(from.keys[i] >> shift) & (buckets - 1)]++);
          }
        },
        length);
  };

  for_each_key([](std::int64_t, std::int64_t) {});
  std::int64_t total = 0;
  for (std::int64_t bucket = 0; bucket < buckets; ++bucket) {
    for (std::int64_t range = 0; range < ranges; ++range) {
      total += std::exchange(places[(range * buckets) + bucket], total);
    }
  }
  for_each_key([from, to](std::int64_t i, std::int64_t place) {
    to.keys[place] = from.keys[i];
    if (from.rows != nullptr) to.rows[place] = from.rows[i];
  });
}

}  // namespace

void radix_sort(KeyedRows items, KeyedRows spare, std::int64_t count, std::int64_t largest) {
  if (count < 2 || largest < 1) return;
  const auto bits = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(largest)));
  const auto passes = static_cast<int>(ceil_div(bits, widest_digit));
  const auto digit = static_cast<int>(ceil_div(bits, passes));
  for (int pass = 0; pass < passes; ++pass) {
    sort_by_digit(items, spare, count, pass * digit, digit);
    std::swap(items, spare);
  }
  if (passes % 2 == 0) return;
  parallel_ranges(count, [&](std::int64_t begin, std::int64_t end) {
    std::copy(items.keys + begin, items.keys + end, spare.keys + begin);
    if (items.rows != nullptr) std::copy(items.rows + begin, items.rows + end, spare.rows + begin);
  });
}

}  // namespace pumice
