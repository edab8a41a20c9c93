// A hint for nvcc's use of registers.
#pragma once

#include "simt/language.h"

namespace pumice::PUMICE_TARGET {

// The same integer or pointer, with its origin hidden. nvcc otherwise saves registers by computing
// addresses anew in each round of a loop, which can take longer than the tensor cores' work.
template <class T>
PUMICE_DEVICE_INLINE T computed_once(T value) {
#ifdef __CUDACC__
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
#endif
  return value;
}

}  // namespace pumice::PUMICE_TARGET
