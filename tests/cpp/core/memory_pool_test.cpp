#include "core/memory_pool.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <random>
#include <vector>

#include "core/parallel.h"

namespace pumice {
namespace {

TEST(MemoryPool, JoinsFreeNeighbours) {
  auto first = std::make_unique<PooledBlock>(1024);
  auto second = std::make_unique<PooledBlock>(2048);
  auto third = std::make_unique<PooledBlock>(1024);
  const PooledBlock fence(64);
  const void* start = first->data();
  first.reset();
  third.reset();
  second.reset();
  EXPECT_EQ(PooledBlock(4096).data(), start);
}

TEST(MemoryPool, LiveBlocksKeepTheirValuesThroughReleasesOnAnyThread) {
  struct Filled {
    std::int64_t size;
    char value;
    PooledBlock block{size};

    Filled(std::int64_t bytes, char byte) : size(bytes), value(byte) {}
    [[nodiscard]] char* begin() const { return static_cast<char*>(block.data()); }
  };
  parallel_tasks(4, [](std::int64_t task) {
    std::mt19937 generator(task);
    std::vector<std::unique_ptr<Filled>> slots(8);
    for (int round = 1; round < 100; ++round) {
      std::unique_ptr<Filled>& slot = slots[generator() % slots.size()];
      if (slot) {
        ASSERT_EQ(std::count(slot->begin(), slot->begin() + slot->size, slot->value), slot->size);
      }
      slot = std::make_unique<Filled>(generator() % 20'000, static_cast<char>(round));
      ASSERT_EQ(reinterpret_cast<std::uintptr_t>(slot->begin()) % 64, 0U);
      std::fill_n(slot->begin(), slot->size, slot->value);
      if (round % 10 == 0) release_pooled_memory();
    }
  });
}

TEST(MemoryPool, AStepLargerThanARegionRepeatsItsAddresses) {
  const auto step = [] {
    // Never touched, so they cost no memory.
    const PooledBlock first(std::int64_t{600} << 20);
    const PooledBlock second(std::int64_t{500} << 20);
    return std::pair(first.data(), second.data());
  };
  const auto addresses = step();
  EXPECT_EQ(step(), addresses);
}

TEST(MemoryPool, RefusesWhatNoMachineHas) {
  EXPECT_THROW(PooledBlock(std::int64_t{1} << 60), std::bad_alloc);
}

}  // namespace
}  // namespace pumice
