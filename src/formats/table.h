#pragma once

#include "simd/generic.h"

namespace pumice::PUMICE_TARGET {

// The index of the level nearest to x / scale in an ascending table of 256.
template <class F>
PUMICE_INLINE Int<F> nearest_level(const float* table, F x, float scale) {
  const F scaled = scale == 0 ? F{} : x / scale;
  Int<F> below{};
  PUMICE_UNROLL
  for (int stride = 128; stride > 0; stride /= 2) {
    below = select(gather(table, below + stride) <= scaled, below + stride, below);
  }
  const Int<F> above = min(below + 1, broadcast<Int<F>>(255));
  return select(gather(table, above) - scaled < scaled - gather(table, below), above, below);
}

}  // namespace pumice::PUMICE_TARGET
