// Runs independent tasks on the thread pool.
#pragma once

#include <cstdint>

namespace pumice {

using TaskBody = void (*)(std::int64_t task, const void* context);

// A free thread claims the next run of tasks. Runs start long, for the prefetchers' sake, and
// shrink towards the end, so that a slow core holds nobody up. Which thread runs a task varies:
// for repeatable bits, size tasks without regard to the thread count.
// The first exception that a task throws is rethrown once all threads have stopped.
void run_tasks(std::int64_t count, TaskBody body, const void* context);

template <class Body>
void parallel_tasks(std::int64_t count, const Body& body) {
  run_tasks(
      count,
      [](std::int64_t task, const void* context) { (*static_cast<const Body*>(context))(task); },
      &body);
}

}  // namespace pumice
