// How a pool takes in one more value, over one lane or a vector.
#pragma once

#include "simd/generic.h"
#include "sparse/row_kernels.h"

namespace pumice::PUMICE_TARGET {

template <PoolRule rule, class F>
PUMICE_INLINE void accumulate(F& value, Int<F>& winner, F x, std::int32_t row) {
  if constexpr (rule == PoolRule::max) {
    // NOLINTNEXTLINE(misc-redundant-expression)
    const auto wins = (x > value) || (x != x);
    value = select(wins, x, value);
    winner = select(wins, broadcast<Int<F>>(row), winner);
  } else if constexpr (rule == PoolRule::max_or_zero) {
    value = max(x, value);
  } else {
    value += x;
  }
}

}  // namespace pumice::PUMICE_TARGET
