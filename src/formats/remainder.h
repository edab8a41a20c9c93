// A 16-bit weight with eight more bits of mantissa. The model holds the nearest 16-bit value, and a
// signed byte the remainder of its magnitude, in 256ths of the distance between two such values.
//
// A remainder is never more than half that distance, so it does no harm to a weight that the user
// has overwritten since.
#pragma once

#include <type_traits>

#include "formats/floating.h"

namespace pumice::PUMICE_TARGET {

template <class F>
struct SplitWeight {
  F nearest;
  Int<F> remainder;
};

template <class Format>
class WithRemainder {
 public:
  template <class F>
  static PUMICE_INLINE F join(F nearest, Int<F> remainder) {
    const UInt<F> sum = to_bits(lifted(abs(nearest))) + (as_unsigned(remainder) << fine_shift);
    const Int<F> bits = max(as_signed(sum), magnitude_bits(lifted(F{})));
    const F joined = with_sign_bit_of(lowered(from_bits(as_unsigned(bits))), nearest);
    return select(magnitude_bits(nearest) < infinity_bits, joined, nearest);
  }

  // It rounds stochastically by the noise's high bits, so to nearest if only the highest is set.
  template <class F>
  static PUMICE_INLINE SplitWeight<F> split(F x, UInt<F> noise) {
    // A NaN's payload must not carry into the sign.
    const Int<F> bits = min(magnitude_bits(lifted(abs(x))), broadcast<Int<F>>(0x7FC00000));
    const Int<F> fine = (bits + as_signed(noise >> (32 - fine_shift))) >> fine_shift;
    const Int<F> coarse = (fine + 128) & ~255;
    return {.nearest = with_sign_bit_of(lowered(from_bits(as_unsigned(coarse) << fine_shift)), x),
            .remainder = fine - coarse};
  }

 private:
  static constexpr bool is_float16 = std::is_same_v<Format, Float16>;
  static constexpr int fine_shift = is_float16 ? 5 : 8;

  // Gives float16's subnormals a binade of their own, so that a float's bits count its values.
  template <class F>
  static PUMICE_INLINE F lifted(F magnitude) {
    if constexpr (is_float16) return magnitude + max(magnitude, broadcast<F>(0x1p-14F));
    return magnitude;
  }
  template <class F>
  static PUMICE_INLINE F lowered(F magnitude) {
    if constexpr (is_float16) return min(magnitude * 0.5F, magnitude - 0x1p-14F);
    return magnitude;
  }
};

// Calls `visit(Format{})` for bfloat16 or float16.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visit>
PUMICE_INLINE void with_half_format(DType dtype, Visit&& visit) {
  if (dtype == DType::bfloat16) return visit(BFloat16{});
  return visit(Float16{});
}

}  // namespace pumice::PUMICE_TARGET
