// What the threads or lanes that share a row combine.
#pragma once

#include "simd/generic.h"

namespace pumice::PUMICE_TARGET {

// Two sums over a row: of plain values, and of products.
template <class T>
struct Sums {
  T plain;
  T product;

  PUMICE_INLINE void add(T value, T factor) {
    plain += value;
    product = fma(value, factor, product);
  }
  PUMICE_INLINE void operator+=(const Sums& other) {
    plain += other.plain;
    product += other.product;
  }
};

// Integers that are ordered like the floats with these bits, NaN apart. It is its own inverse.
template <class I>
PUMICE_INLINE I ordered(I bits) {
  return bits ^ ((bits >> 31) & 0x7FFFFFFF);
}

}  // namespace pumice::PUMICE_TARGET
