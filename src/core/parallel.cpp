#include "core/parallel.h"

#include <algorithm>
#include <atomic>
#include <exception>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "pumice/error.h"
#include "pumice/runtime.h"

namespace pumice {
namespace {

void default_parallel_for(std::int64_t count, ThreadPool::Body body, void* context) {
#ifdef _OPENMP
#pragma omp parallel for schedule(static)
#endif
  for (std::int64_t i = 0; i < count; ++i) body(i, i + 1, context);
}

int default_thread_count() {
#ifdef _OPENMP
  return omp_get_max_threads();
#else
  return 1;
#endif
}

ThreadPool& current_pool() {
  static ThreadPool pool{.parallel_for = default_parallel_for,
                         .thread_count = default_thread_count};
  return pool;
}

struct TaskQueue {
  std::int64_t count;
  std::int64_t workers;
  TaskBody body;
  const void* context;
  std::atomic<std::int64_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure{};
};

#ifdef __SANITIZE_THREAD__
// Deals the tasks out in turn, so that ThreadSanitizer sees every race between neighbours. With
// claims, the first thread often does all, and each claim orders the tasks before and after it.
void take_tasks(const TaskQueue& queue, std::int64_t worker, std::int64_t end_worker) {
  for (std::int64_t task = 0; task < queue.count; ++task) {
    const std::int64_t owner = task % queue.workers;
    if (owner >= worker && owner < end_worker) queue.body(task, worker, queue.context);
  }
}
#else
void take_tasks(TaskQueue& queue, std::int64_t worker, std::int64_t /*end_worker*/) {
  for (std::int64_t first = queue.next; first < queue.count;) {
    const std::int64_t end = first + 1 + ((queue.count - first - 1) / (4 * queue.workers));
    if (!queue.next.compare_exchange_weak(first, end)) continue;
    for (std::int64_t task = first; task < end; ++task) queue.body(task, worker, queue.context);
    first = queue.next;
  }
}
#endif

void drain(std::int64_t worker, std::int64_t end_worker, void* context) {
  auto& queue = *static_cast<TaskQueue*>(context);
  try {
    take_tasks(queue, worker, end_worker);
  } catch (...) {
    queue.next = queue.count;
    if (!queue.failed.exchange(true)) queue.failure = std::current_exception();
  }
}

}  // namespace

void set_thread_pool(ThreadPool pool) {
  if (pool.parallel_for == nullptr || pool.thread_count == nullptr) {
    throw ArgumentError("set_thread_pool", "pool", "two functions", "a null pointer");
  }
  current_pool() = pool;
}

int thread_count() { return current_pool().thread_count(); }

void run_tasks(std::int64_t count, std::int64_t most_workers, TaskBody body, const void* context) {
  const std::int64_t workers =
      count < 2 ? 1 : std::min<std::int64_t>({count, most_workers, thread_count()});
  if (workers < 2) {
    for (std::int64_t task = 0; task < count; ++task) body(task, 0, context);
    return;
  }
  TaskQueue queue{.count = count, .workers = workers, .body = body, .context = context};
  current_pool().parallel_for(workers, drain, &queue);
  if (queue.failure) std::rethrow_exception(queue.failure);
}

}  // namespace pumice
