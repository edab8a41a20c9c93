// cp.async: copies from global to shared memory that bypass registers and run in the background.
//
// A thread starts copies, commits them as a group, and later waits. Its own wait shows them only
// to itself, so a barrier must follow before other threads read them.
#pragma once

#include "simt/memory.h"

namespace pumice::PUMICE_TARGET {

// Copies `source_bytes` and fills the rest of `bytes` with zeros. Both addresses must be multiples
// of `bytes`. With a `source_bytes` of 0, `from` is not read.
template <int bytes>
PUMICE_DEVICE_INLINE void copy_async(void* to, const void* from, int source_bytes = bytes,
                                     [[maybe_unused]] CallSite site = CallSite::here()) {
  static_assert(bytes == 4 || bytes == 8 || bytes == 16);
#ifdef __CUDACC__
  // Only the widest copy may bypass the L1 cache.
  if constexpr (bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(source_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 :
                 : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "n"(bytes),
                   "r"(source_bytes)
                 : "memory");
  }
#else
  executor::start_copy(to, from, bytes, source_bytes, site);
#endif
}

// Closes a group, which may be empty.
PUMICE_DEVICE_INLINE void commit_copies() {
#ifdef __CUDACC__
  asm volatile("cp.async.commit_group;" : : : "memory");
#else
  executor::commit_copies();
#endif
}

// Waits for all of this thread's groups but the newest `groups_left_pending`.
template <int groups_left_pending = 0>
PUMICE_DEVICE_INLINE void wait_for_copies() {
#ifdef __CUDACC__
  asm volatile("cp.async.wait_group %0;" : : "n"(groups_left_pending) : "memory");
#else
  executor::wait_for_copies(groups_left_pending);
#endif
}

}  // namespace pumice::PUMICE_TARGET
