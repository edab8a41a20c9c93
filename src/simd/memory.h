// Prefetching and an atomic maximum, for CPU kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "simd/lane.h"

namespace pumice::PUMICE_TARGET {

// Asks for the `count` elements that lie `ahead` elements after `at`, perhaps past the tensor's
// end, in that level of the cache.
template <int count, int level = 1, class T>
PUMICE_INLINE void prefetch_ahead(const T* at, std::size_t ahead) {
  const auto address = reinterpret_cast<std::uintptr_t>(at) + (ahead * sizeof(T));
  PUMICE_UNROLL
  for (std::size_t byte = 0; byte < count * sizeof(T); byte += 64) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(address + byte), 0, 4 - level);
  }
}

// Raises a magnitude that threads share, a float or its bits, to the one with these bits.
template <class T>
PUMICE_INLINE void raise_to(T& shared, std::int32_t magnitude) {
  T seen{};
  auto wanted = bit_cast<T>(magnitude);
  __atomic_load(&shared, &seen, __ATOMIC_RELAXED);
  while (bit_cast<std::int32_t>(seen) < magnitude &&
         !__atomic_compare_exchange(&shared, &seen, &wanted, true, __ATOMIC_RELAXED,
                                    __ATOMIC_RELAXED)) {
  }
}

}  // namespace pumice::PUMICE_TARGET
