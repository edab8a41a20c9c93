#include "core/parallel.h"

#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <iostream>
#include <stdexcept>
#include <thread>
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

TEST(Parallel, AWorkerRunsOneTaskAtATime) {
  for (const int workers : {1, 2, 5}) {
    std::vector<std::atomic<int>> running(workers);
    parallel_worker_tasks(200, workers, [&](std::int64_t, std::int64_t worker) {
      EXPECT_EQ(++running.at(worker), 1);
      std::this_thread::yield();
      --running.at(worker);
    });
  }
}

TEST(Parallel, RethrowsWhatATaskThrew) {
  const auto fail_once = [](std::int64_t task) {
    if (task == 37) throw std::range_error("planted");
  };
  EXPECT_THROW(parallel_tasks(100, fail_once), std::range_error);
}

TEST(Parallel, RefusesAnIncompletePool) { EXPECT_THROW(set_thread_pool({}), ArgumentError); }

TEST(Parallel, TasksMayRunTasks) {
  std::atomic<int> runs = 0;
  parallel_tasks(5, [&](std::int64_t) { parallel_tasks(7, [&](std::int64_t) { ++runs; }); });
  EXPECT_EQ(runs.load(), 35);
}

void run_on_own_threads(std::int64_t count, ThreadPool::Body body, void* context) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (int i = 0; i < count; ++i) threads.emplace_back(body, i, i + 1, context);
}

#ifdef __SANITIZE_THREAD__
// ThreadSanitizer cannot see OpenMP's synchronization, so every test gets plain threads.
const bool has_plain_threads = (set_thread_pool({run_on_own_threads, [] { return 3; }}), true);

[[noreturn]] void race_between_two_tasks() {
  volatile std::int64_t shared = 0;
  parallel_tasks(2, [&](std::int64_t task) { shared = task; });
  std::abort();
}

TEST(ParallelDeathTest, ThreadSanitizerSeesARaceBetweenShortTasks) {
  EXPECT_DEATH(race_between_two_tasks(), "data race");
}
#endif

// Logs each call.
constexpr ThreadPool three_threads{
    .parallel_for =
        [](std::int64_t count, ThreadPool::Body body, void* context) {
          std::cerr << count << " workers, ";
          run_on_own_threads(count, body, context);
        },
    .thread_count = [] { return 3; }};

[[noreturn]] void log_tasks_on_three_threads() {
  set_thread_pool(three_threads);
  for (const int count : {1, 2, 100}) {
    std::atomic<std::int64_t> sum = 0;
    parallel_tasks(count, [&](std::int64_t task) { sum += task + 1; });
    std::cerr << "sum " << sum << "; ";
  }
  try {
    parallel_tasks(100, [](std::int64_t) { throw std::range_error("planted"); });
  } catch (const std::range_error& error) {
    std::cerr << error.what();
  }
  std::_Exit(thread_count());
}

// In a child process, since the default pool cannot be put back.
TEST(ParallelDeathTest, TheCallersPoolRunsTheTasks) {
  EXPECT_EXIT(log_tasks_on_three_threads(), testing::ExitedWithCode(3),
              "sum 1; 2 workers, sum 3; 3 workers, sum 5050; 3 workers, planted");
}

}  // namespace
}  // namespace pumice
