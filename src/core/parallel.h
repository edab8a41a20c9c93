// Runs independent tasks on the thread pool.
#pragma once

#include <cstdint>

namespace pumice {

using TaskBody = void (*)(std::int64_t task, std::int64_t worker, const void* context);

// A free thread claims the next run of tasks. Runs start long, for the prefetchers' sake, and
// shrink towards the end, so that a slow core holds nobody up. Which thread runs a task varies:
// for repeatable bits, size tasks without regard to the thread count.
// The first exception that a task throws is rethrown once all threads have stopped.
void run_tasks(std::int64_t count, std::int64_t most_workers, TaskBody body, const void* context);

// Calls `body(task, worker)`. Tasks that run at the same time have different workers, all below
// `most_workers`, so each may have its own scratch memory.
template <class Body>
void parallel_worker_tasks(std::int64_t count, std::int64_t most_workers, const Body& body) {
  run_tasks(
      count, most_workers,
      [](std::int64_t task, std::int64_t worker, const void* context) {
        (*static_cast<const Body*>(context))(task, worker);
      },
      &body);
}

template <class Body>
void parallel_tasks(std::int64_t count, const Body& body) {
  parallel_worker_tasks(count, count, [&](std::int64_t task, std::int64_t) { body(task); });
}

}  // namespace pumice
