#include "sparse/voxel_sort.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

namespace pumice {
namespace {

constexpr std::int64_t rows_a_task = 1 << 15;
// More buckets than this would not keep their cache lines while they are filled.
constexpr int widest_digit = 10;

void sort_by_digit(const KeyedRow* from, KeyedRow* to, std::int64_t count, int shift, int bits) {
  const std::int64_t buckets = std::int64_t{1} << bits;
  const std::int64_t tasks = ceil_div(count, rows_a_task);
  std::vector<std::int32_t> places(tasks * buckets);
  const auto for_each_row = [&](const auto& visit) {
    parallel_runs(count, rows_a_task, [&](std::int64_t begin, std::int64_t end) {
      std::int32_t* const own = &places[begin / rows_a_task * buckets];
      for (std::int64_t i = begin; i < end; ++i) {
        visit(from[i], own[(from[i].key >> shift) & (buckets - 1)]);
      }
    });
  };
  for_each_row([](const KeyedRow& /*row*/, std::int32_t& tally) { ++tally; });
  std::int32_t next = 0;
  for (std::int64_t bucket = 0; bucket < buckets; ++bucket) {
    for (std::int64_t task = 0; task < tasks; ++task) {
      std::int32_t& place = places[(task * buckets) + bucket];
      const std::int32_t tally = std::exchange(place, next);
      next += tally;
    }
  }
  for_each_row([to](const KeyedRow& row, std::int32_t& place) { to[place++] = row; });
}

}  // namespace

void sort_by_key(KeyedRows& rows, std::int64_t count, std::int64_t greatest_key) {
  const auto by_key = [](const KeyedRow& a, const KeyedRow& b) { return a.key < b.key; };
  if (std::is_sorted(rows.get(), rows.get() + count, by_key)) return;
  const int bits = std::bit_width(static_cast<std::uint64_t>(greatest_key));
  const auto digit = static_cast<int>(ceil_div(bits, ceil_div(bits, widest_digit)));
  KeyedRows spare = std::make_unique_for_overwrite<KeyedRow[]>(count);
  for (int shift = 0; shift < bits; shift += digit) {
    sort_by_digit(rows.get(), spare.get(), count, shift, digit);
    rows.swap(spare);
  }
}

}  // namespace pumice
