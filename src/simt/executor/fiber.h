// A stack that can be left and resumed. ucontext would make a system call at every switch.
#pragma once

#include <cstddef>

namespace pumice::simt::executor {

class Fiber {
 public:
  // Stands for the caller's own stack.
  Fiber() = default;
  // The first switch to it calls `entry`, which must never return.
  explicit Fiber(void (*entry)());
  Fiber(const Fiber&) = delete;
  Fiber(Fiber&&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  Fiber& operator=(Fiber&&) = delete;
  // Objects on the stack are not destroyed.
  ~Fiber();

  // Call it on the running fiber. It returns when another switches back.
  void switch_to(Fiber& next);

 private:
  static void start();
  void finish_switch();

  void* stack_pointer_ = nullptr;
  void* mapping_ = nullptr;
  void (*entry_)() = nullptr;
  // For AddressSanitizer.
  [[maybe_unused]] void* fake_stack_ = nullptr;
  [[maybe_unused]] const void* stack_bottom_ = nullptr;
  [[maybe_unused]] std::size_t stack_bytes_ = 0;
};

}  // namespace pumice::simt::executor
