#include "core/parallel.h"

#include <gtest/gtest.h>

#include <atomic>
#include <stdexcept>
#include <vector>

#include "pumice/error.h"
#include "pumice/runtime.h"

namespace pumice {
namespace {

TEST(Parallel, RunsEveryTaskOnce) {
  for (const int count : {0, 1, 2, 3, 1000}) {
    std::vector<std::atomic<int>> runs(count);
    parallel_tasks(count, [&](std::int64_t task) { ++runs[task]; });
    for (const auto& run : runs) EXPECT_EQ(run.load(), 1);
  }
}

TEST(Parallel, RethrowsWhatATaskThrew) {
  const auto fail_once = [](std::int64_t task) {
    if (task == 37) throw std::range_error("planted");
  };
  EXPECT_THROW(parallel_tasks(100, fail_once), std::range_error);
}

TEST(Parallel, RefusesAnIncompletePool) { EXPECT_THROW(set_thread_pool({}), ArgumentError); }

}  // namespace
}  // namespace pumice
