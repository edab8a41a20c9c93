#include "core/strides.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>
#include <vector>

namespace pumice {
namespace {

using Numbers = std::vector<std::int64_t>;

TensorView strided(const Numbers& sizes, const Numbers& strides) {
  TensorView view{.rank = static_cast<int>(sizes.size())};
  std::ranges::copy(sizes, view.sizes.begin());
  std::ranges::copy(strides, view.strides.begin());
  return view;
}

// The reference: each element's offset, in row-major order.
Numbers offsets_of(const TensorView& view) {
  Numbers offsets{0};
  for (int d = 0; d < view.rank; ++d) {
    Numbers finer;
    for (const std::int64_t outer : offsets) {
      for (int i = 0; i < view.sizes[d]; ++i) finer.push_back(outer + (i * view.strides[d]));
    }
    offsets = finer;
  }
  return offsets;
}

std::int64_t draw(std::mt19937& random, std::int64_t low, std::int64_t high) {
  return std::uniform_int_distribution<std::int64_t>(low, high)(random);
}

// What slicing, flipping and permuting can make of a contiguous tensor.
TensorView disjoint_view(std::mt19937& random) {
  TensorView view{.rank = static_cast<int>(draw(random, 0, TensorView::max_rank))};
  Numbers order(view.rank);
  std::iota(order.rbegin(), order.rend(), 0);
  if (draw(random, 0, 1) == 0) std::ranges::shuffle(order, random);
  std::int64_t span = 1;
  for (const std::int64_t d : order) {
    view.sizes[d] = draw(random, 1, view.rank > 4 ? 2 : 5);
    const std::int64_t step = draw(random, 0, 3) == 0 ? span + 1 : span;
    view.strides[d] = draw(random, 0, 5) == 0 ? -step : step;
    span = step * view.sizes[d];
  }
  return view;
}

// Any strides at all: zero, equal and interleaved ones too.
TensorView arbitrary_view(std::mt19937& random) {
  TensorView view{.rank = static_cast<int>(draw(random, 1, 4))};
  for (int d = 0; d < view.rank; ++d) {
    view.sizes[d] = draw(random, 1, 4);
    view.strides[d] = draw(random, -4, 12);
  }
  return view;
}

template <class Body>
void for_many(TensorView (*make_view)(std::mt19937&), const Body& body) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 300 && !testing::Test::HasFailure(); ++trial) {
    const TensorView view = make_view(random);
    SCOPED_TRACE(to_string(view.shape()) + " by " + to_string(std::span(view.strides)));
    body(view, random);
  }
}

// Numbered memory that is exactly as large as a view needs, and a range of its elements.
template <class T>
struct Window {
  Window(const TensorView& view, std::mt19937& random)
      : offsets(offsets_of(view)),
        origin(-std::ranges::min(offsets)),
        memory(origin + std::ranges::max(offsets) + 1),
        position(draw(random, 0, view.count())),
        count(draw(random, 0, view.count() - position)) {
    std::iota(memory.begin(), memory.end(), 1);
  }
  [[nodiscard]] std::int64_t place(std::int64_t i) const { return origin + offsets[position + i]; }

  Numbers offsets;
  std::int64_t origin;
  std::vector<T> memory;
  std::int64_t position;
  std::int64_t count;
};

template <class T>
void expect_gather(const TensorView& view, std::mt19937& random) {
  const Window<T> window(view, random);
  std::vector<T> expected(window.count + 1);
  for (int i = 0; i < window.count; ++i) expected[i] = window.memory[window.place(i)];
  std::vector<T> packed(window.count + 1);
  gather_strided(packed.data(), &window.memory[window.origin], strides_of(view), sizeof(T),
                 window.position, window.count);
  EXPECT_EQ(packed, expected);
}

template <class T>
void expect_scatter(const TensorView& view, std::mt19937& random) {
  Window<T> window(view, random);
  std::vector<T> packed(window.count);
  std::vector<T> expected = window.memory;
  for (int i = 0; i < window.count; ++i) expected[window.place(i)] = packed[i] = ~i;
  scatter_strided(&window.memory[window.origin], packed.data(), strides_of(view), sizeof(T),
                  window.position, window.count);
  EXPECT_EQ(window.memory, expected);
}

TEST(Strides, OffsetsMatchTheReference) {
  for (const auto make_view : {disjoint_view, arbitrary_view}) {
    for_many(make_view, [](const TensorView& view, std::mt19937& /*random*/) {
      const Strides strides = strides_of(view);
      Numbers offsets(view.count());
      for (int i = 0; i < view.count(); ++i) offsets[i] = strides.offset(i);
      EXPECT_EQ(offsets, offsets_of(view));
    });
  }
}

TEST(Strides, OffsetsAre64Bit) {
  constexpr std::int64_t side = std::int64_t{1} << 20;
  EXPECT_EQ(strides_of(strided({side, side}, {1, side})).offset((side * side) - 2),
            (side * side) - 1 - side);
}

TEST(Strides, DimensionsMergeWherePossible) {
  EXPECT_EQ(strides_of(strided({2, 3, 4}, {12, 4, 1})).rank, 0);
  EXPECT_EQ(strides_of(strided({2, 1, 3, 4}, {24, 5, 8, 2})).rank, 1);
  EXPECT_EQ(strides_of(strided({2, 3, 4}, {20, 4, 1})).rank, 2);
}

TEST(Strides, GatherReadsAnyRange) {
  for (const auto make_view : {disjoint_view, arbitrary_view}) {
    for_many(make_view, expect_gather<std::uint16_t>);
    for_many(make_view, expect_gather<std::uint32_t>);
  }
}

TEST(Strides, ScatterWritesAnyRangeAndNothingElse) {
  for_many(disjoint_view, expect_scatter<std::uint16_t>);
  for_many(disjoint_view, expect_scatter<std::uint32_t>);
}

TEST(Strides, EveryOverlapIsReported) {
  int overlaps = 0;
  for_many(arbitrary_view, [&](const TensorView& view, std::mt19937& /*random*/) {
    const Numbers offsets = offsets_of(view);
    if (std::set(offsets.begin(), offsets.end()).size() == offsets.size()) return;
    ++overlaps;
    EXPECT_TRUE(may_overlap_itself(view));
  });
  EXPECT_GT(overlaps, 50);
}

TEST(Strides, OrdinaryViewsAreNotTakenForOverlaps) {
  for_many(disjoint_view, [](const TensorView& view, std::mt19937& /*random*/) {
    EXPECT_FALSE(may_overlap_itself(view));
  });
  EXPECT_FALSE(may_overlap_itself(strided({0, 3}, {0, 0})));
}

TEST(Strides, ByteRangeSpansTheExtremeElements) {
  for_many(arbitrary_view, [](TensorView view, std::mt19937& random) {
    Window<std::uint16_t> window(view, random);
    view.data = &window.memory[window.origin];
    view.dtype = DType::float16;
    const ByteRange range = byte_range(view);
    EXPECT_EQ(range.begin, reinterpret_cast<std::uintptr_t>(window.memory.data()));
    EXPECT_EQ(range.end - range.begin, 2 * window.memory.size());
  });
  const ByteRange empty = byte_range(strided({3, 0}, {5, 1}));
  EXPECT_EQ(empty.begin, empty.end);
}

}  // namespace
}  // namespace pumice
