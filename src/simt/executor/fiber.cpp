#include "simt/executor/fiber.h"

#include <sys/mman.h>

#include <new>

#include "simt/executor/sanitizer.h"

// Saves the registers that a callee must preserve and stores the stack pointer in *from, then
// does the reverse with `to`.
extern "C" void pumice_switch_stack(void** from, void* to);

#ifdef __x86_64__
asm(R"(
  .pushsection .text
  .p2align 4
  .globl pumice_switch_stack
  .hidden pumice_switch_stack
  .type pumice_switch_stack, @function
pumice_switch_stack:
  pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
  ret
  .popsection
)");
// Six registers, where to resume, and a null return address that also aligns the stack.
constexpr int first_frame_words = 8;
constexpr int resume_word = 6;
#elif defined(__aarch64__)
asm(R"(
  .pushsection .text
  .p2align 4
  .globl pumice_switch_stack
  .hidden pumice_switch_stack
  .type pumice_switch_stack, %function
pumice_switch_stack:
  sub sp, sp, #160
  stp x29, x30, [sp, #0];   stp x19, x20, [sp, #16];  stp x21, x22, [sp, #32]
  stp x23, x24, [sp, #48];  stp x25, x26, [sp, #64];  stp x27, x28, [sp, #80]
  stp d8, d9, [sp, #96];    stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x29, x30, [sp, #0];   ldp x19, x20, [sp, #16];  ldp x21, x22, [sp, #32]
  ldp x23, x24, [sp, #48];  ldp x25, x26, [sp, #64];  ldp x27, x28, [sp, #80]
  ldp d8, d9, [sp, #96];    ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
  .popsection
)");
constexpr int first_frame_words = 20;
constexpr int resume_word = 1;
#else
#error "The SIMT executor needs x86-64 or AArch64. Configure with -DPUMICE_SIMT=OFF."
#endif

namespace pumice::simt::executor {
namespace {

constexpr std::size_t guard_bytes = std::size_t{64} * 1024;
constexpr std::size_t usable_bytes = std::size_t{256} * 1024;

Fiber* leaving = nullptr;
Fiber* entering = nullptr;

// Stacks that all began at a page boundary would compete for the same few cache sets.
std::size_t next_stagger() {
  static std::size_t count = 0;
  return count++ % 64 * 576;
}

}  // namespace

Fiber::Fiber(void (*entry)())
    : mapping_(mmap(nullptr, guard_bytes + usable_bytes, PROT_NONE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)),
      entry_(entry),
      stack_bytes_(usable_bytes) {
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  std::byte* bottom = static_cast<std::byte*>(mapping_) + guard_bytes;
  if (mprotect(bottom, usable_bytes, PROT_READ | PROT_WRITE) != 0) {
    munmap(mapping_, guard_bytes + usable_bytes);
    throw std::bad_alloc();
  }
  stack_bottom_ = bottom;
  void** frame = reinterpret_cast<void**>(bottom + usable_bytes - next_stagger());
  frame -= first_frame_words;
  frame[resume_word] = reinterpret_cast<void*>(&start);
  stack_pointer_ = static_cast<void*>(frame);
}

Fiber::~Fiber() {
  if (mapping_ == nullptr) return;
  ASAN_UNPOISON_MEMORY_REGION(stack_bottom_, stack_bytes_);
  munmap(mapping_, guard_bytes + usable_bytes);
}

void Fiber::start() {
  entering->finish_switch();
  entering->entry_();
}

void Fiber::switch_to(Fiber& next) {
  if (&next == this) return;
  leaving = this;
  entering = &next;
#ifdef PUMICE_WITH_ASAN
  __sanitizer_start_switch_fiber(&fake_stack_, next.stack_bottom_, next.stack_bytes_);
#endif
  pumice_switch_stack(&stack_pointer_, next.stack_pointer_);
  finish_switch();
}

void Fiber::finish_switch() {
#ifdef PUMICE_WITH_ASAN
  __sanitizer_finish_switch_fiber(fake_stack_, &leaving->stack_bottom_, &leaving->stack_bytes_);
#endif
}

}  // namespace pumice::simt::executor
