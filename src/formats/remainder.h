// A 16-bit weight with eight more bits of mantissa. A byte holds those bits, and the model holds
// one of the two neighbouring 16-bit values. The byte alone says which: the larger one about as
// often as makes the model's weights unbiased.
//
// The nearest value would not do. A model that comes from a 16-bit checkpoint would then show no
// change under half a unit in the last place, and at a rate of 1e-5 that is a quarter of what
// fine-tuning learns.
//
// A remainder is less than one such unit, so it does no harm to a weight that the user has
// overwritten since.
#pragma once

#include <type_traits>

#include "formats/floating.h"

namespace pumice::PUMICE_TARGET {

template <class F>
struct SplitWeight {
  F narrow;
  Int<F> remainder;
};

template <class Format>
class WithRemainder {
 public:
  template <class F>
  static PUMICE_INLINE F join(F narrow, Int<F> remainder) {
    const UInt<F> sum =
        to_bits(lifted(abs(narrow))) + (as_unsigned(offset(remainder)) << fine_shift);
    const Int<F> bits = max(as_signed(sum), magnitude_bits(lifted(F{})));
    const F joined = with_sign_bit_of(lowered(from_bits(as_unsigned(bits))), narrow);
    return select(magnitude_bits(narrow) < infinity_bits, joined, narrow);
  }

  // It rounds stochastically by the noise's high bits, so to nearest if only the highest is set.
  template <class F>
  static PUMICE_INLINE SplitWeight<F> split(F x, UInt<F> noise) {
    // A NaN's payload must not carry into the sign.
    const Int<F> bits = min(magnitude_bits(lifted(abs(x))), broadcast<Int<F>>(0x7FC00000));
    const Int<F> fine = (bits + as_signed(noise >> (32 - fine_shift))) >> fine_shift;
    const Int<F> coarse = fine - offset(fine);
    return {.narrow = with_sign_bit_of(lowered(from_bits(as_unsigned(coarse) << fine_shift)), x),
            .remainder = ((fine + 128) & 255) - 128};
  }

 private:
  static constexpr bool is_float16 = std::is_same_v<Format, Float16>;
  static constexpr int fine_shift = is_float16 ? 5 : 8;

  // From the model's magnitude to the precise one, in 256ths of a unit. Multiples of 159, the
  // golden section of 256, spread evenly over any run of bytes, and serve as the noise.
  template <class I>
  static PUMICE_INLINE I offset(I remainder) {
    const I byte = remainder & 255;
    return select((((byte * 159) - 1) & 255) < byte, byte - 256, byte);
  }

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
