#include "core/buffers.h"

#include <gtest/gtest.h>

#include <array>

namespace pumice {
namespace {

TEST(Buffers, PartsOverlapOnlyIfTheyShareAnElement) {
  std::array<std::int32_t, 8> memory{};
  const Buffer all{.data = memory.data(), .count = 8, .dtype = DType::int32};
  const Buffer middle = part_of(all, 2, 3);
  EXPECT_EQ(middle.data, &memory[2]);
  EXPECT_EQ(bytes_of(middle), 12);
  const auto overlaps = [&](std::int64_t first, std::int64_t count) {
    return byte_range(middle).overlaps(byte_range(part_of(all, first, count)));
  };
  EXPECT_TRUE(overlaps(0, 3) && overlaps(3, 1) && overlaps(4, 4) && overlaps(0, 8));
  EXPECT_FALSE(overlaps(0, 2) || overlaps(3, 0) || overlaps(5, 3));
}

}  // namespace
}  // namespace pumice
