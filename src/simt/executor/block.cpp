// Schedules the threads of one block. Each hands over directly to the next.
#include "simt/executor/block.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>
#include <utility>

#include "simt/executor/fiber.h"

namespace pumice::simt::executor {
namespace {

enum class Wait : std::uint8_t { warp, block, end };

// Why a thread stopped, and where.
struct Stop {
  Wait wait = Wait::end;
  CallSite site{};
  unsigned thread = 0;
};

struct Block {
  void (*body)(const void*) = nullptr;
  const void* context = nullptr;
  int step = 1;
  int first_thread = 0;
  int last_thread = 0;
  // The running warp's first and last threads, in running order.
  int first_lane = 0;
  int last_lane = 0;
  Stop warp_stop;
  Stop block_stop;
  // Early lanes fill one while late lanes still read the other.
  std::array<Mailbox, 2> mailboxes{};
  unsigned round = 0;
  std::string fault;
};

Block block;
Fiber caller;
// They are kept from launch to launch, parked at the end of their last kernel.
std::array<std::optional<Fiber>, max_block_threads> fibers;

Fiber& fiber_of(unsigned thread) {
  return *fibers[thread];  // NOLINT(bugprone-unchecked-optional-access): run_block made it.
}

std::string describe(CallSite site) {
  const std::string path = site.file;
  return path.substr(path.rfind('/') + 1) + ":" + std::to_string(site.line);
}

std::string describe(const Stop& stop) {
  const std::string thread = "thread " + std::to_string(stop.thread);
  if (stop.wait == Wait::end) return thread + " has returned";
  return thread + " waits for its " + (stop.wait == Wait::warp ? "warp" : "block") + " at " +
         describe(stop.site);
}

[[noreturn]] void abandon() {
  fiber_of(threadIdx.x).switch_to(caller);
  std::abort();  // Never reached: run_block discards the fibers.
}

[[noreturn]] __attribute__((noinline)) void fail_divergent(const Stop& a, const Stop& b) {
  const bool in_warp = a.wait == Wait::warp || b.wait == Wait::warp;
  block.fault = std::string(in_warp ? "divergent warp operation: " : "divergent barrier: ") +
                describe(a) + ", but " + describe(b);
  abandon();
}

PUMICE_INLINE void expect_same(Stop& expected, const Stop& stop, bool is_first) {
  if (is_first) {
    expected = stop;
  } else if (stop.wait != expected.wait || stop.site.line != expected.site.line) {
    fail_divergent(expected, stop);
  }
}

// Returns `thread`, the first of its warp to run.
int enter_warp(int thread) {
  const int lowest = thread - (thread % warp_size);
  const int highest = std::min(lowest + warp_size, static_cast<int>(blockDim.x)) - 1;
  block.first_lane = thread;
  block.last_lane = block.step > 0 ? highest : lowest;
  return thread;
}

void stop_at(Wait wait, CallSite site) {
  const Stop stop{.wait = wait, .site = site, .thread = threadIdx.x};
  const int thread = static_cast<int>(threadIdx.x);
  Fiber& running = fiber_of(threadIdx.x);
  expect_same(block.warp_stop, stop, thread == block.first_lane);
  if (wait != Wait::warp) expect_same(block.block_stop, stop, thread == block.first_thread);

  int next = thread + block.step;
  if (thread == block.last_lane) {
    if (wait == Wait::warp) {
      if (std::abs(thread - block.first_lane) != warp_size - 1) {
        fail("warp operation in a warp of fewer than 32 lanes", site);
      }
      ++block.round;
      next = block.first_lane;
    } else if (thread != block.last_thread) {
      enter_warp(next);
    } else if (wait == Wait::block) {
      next = enter_warp(block.first_thread);
    } else {
      running.switch_to(caller);
      return;
    }
  }
  threadIdx.x = static_cast<unsigned>(next);
  running.switch_to(fiber_of(threadIdx.x));
}

[[noreturn]] void run_thread() {
  while (true) {
    block.body(block.context);
    stop_at(Wait::end, {});
  }
}

}  // namespace

void wait_for_block(CallSite site) { stop_at(Wait::block, site); }
void wait_for_warp(CallSite site) { stop_at(Wait::warp, site); }

Mailbox& next_mailbox() { return block.mailboxes[block.round % 2]; }

void fail(const char* fault, CallSite site) {
  block.fault =
      std::string(fault) + ", by thread " + std::to_string(threadIdx.x) + " at " + describe(site);
  abandon();
}

std::string run_block(void (*body)(const void*), const void* context, bool backwards) {
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    if (!fibers[thread]) fibers[thread].emplace(run_thread);
  }
  const int highest = static_cast<int>(blockDim.x) - 1;
  block.body = body;
  block.context = context;
  block.step = backwards ? -1 : 1;
  block.first_thread = backwards ? highest : 0;
  block.last_thread = backwards ? 0 : highest;
  threadIdx.x = static_cast<unsigned>(enter_warp(block.first_thread));
  caller.switch_to(fiber_of(threadIdx.x));
  if (!block.fault.empty()) {
    for (std::optional<Fiber>& fiber : fibers) fiber.reset();
  }
  return std::exchange(block.fault, {});
}

}  // namespace pumice::simt::executor
