// CUDA's extensions to C++, or the executor's stand-ins for them. There is none for __shared__:
// kernels call shared_memory().
#pragma once

#include "core/portable.h"
#include "simt/device.h"

#ifdef __CUDACC__
#define PUMICE_DEVICE_INLINE __device__ __forceinline__
// NDEBUG hides the toolkit's declaration.
extern "C" __host__ __device__ void __assert_fail(const char*, const char*, unsigned int,
                                                  const char*) noexcept;
#else
#include "simt/executor/executor.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ PUMICE_INLINE
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
#define PUMICE_DEVICE_INLINE PUMICE_INLINE
#endif

namespace pumice::PUMICE_TARGET {

// Declare a large parameter as `__grid_constant__ GridConstant<T> name`. On the executor that
// saves a copy for each thread.
//
// A CallSite lets the executor tell one barrier or shuffle from another. It costs a card nothing.
#ifdef __CUDACC__
template <class T>
using GridConstant = const T;

struct CallSite {
  static PUMICE_DEVICE_INLINE CallSite here() { return {}; }
};
#else
template <class T>
using GridConstant = const T&;

using executor::CallSite;
#endif

PUMICE_DEVICE_INLINE int lane_index() { return static_cast<int>(threadIdx.x % warp_size); }
PUMICE_DEVICE_INLINE int warp_index() { return static_cast<int>(threadIdx.x / warp_size); }

PUMICE_DEVICE_INLINE int popcount(std::uint32_t bits) {
#ifdef __CUDACC__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

// `bits` must not be zero.
PUMICE_DEVICE_INLINE int lowest_set_bit(std::uint32_t bits) {
#ifdef __CUDACC__
  return __ffs(static_cast<int>(bits)) - 1;
#else
  return __builtin_ctz(bits);
#endif
}

// A device-side assertion: the card prints the message, and every later CUDA call of the process
// fails. It is for what would otherwise be a silent wrong result. The executor's launch throws.
PUMICE_DEVICE_INLINE void fail_on_device(const char* message,
                                         [[maybe_unused]] CallSite site = CallSite::here()) {
#ifdef __CUDACC__
  __assert_fail(message, "pumice", 0, "");
#else
  executor::fail(message, site);
#endif
}

}  // namespace pumice::PUMICE_TARGET
