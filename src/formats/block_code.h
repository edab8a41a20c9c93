// What Pumice's own codes for optimizer state have in common.
#pragma once

#include "simd/generic.h"

namespace pumice::PUMICE_TARGET {

constexpr std::uint32_t one_bits = 127U << 23;
constexpr std::uint32_t mantissa_mask = (1U << 23) - 1;

// Elements this far apart in a tile are rounded with the same noise, which then stays in registers.
constexpr int short_noise_period = 16;

// What a codec may go by to choose a block's word.
struct Block {
  float largest;  // magnitudes
  float least;
  float old_word;
  float root_kept;  // the square root of the factor by which the step decayed a divisor
  std::uint32_t noise;
};

template <class Encoder>
struct Fitted {
  float word;
  Encoder encoder;  // what `encode` takes
};

// The word that a block of codes shares. Its last bit, which must be clear in `bits`, makes the
// number of set bits even. So a checkpoint's reader notices a flipped bit, which in an exponent
// would change a step enormously.
PUMICE_INLINE float with_parity(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  return from_bits(bits | (__popc(bits) & 1U));
#else
  return from_bits(bits | static_cast<std::uint32_t>(__builtin_parity(bits)));
#endif
}

// A factor no less than `least`, which must be positive.
PUMICE_INLINE float scale_word_from(float least) { return with_parity((to_bits(least) + 1) & ~1U); }

// In [0, 1), and coarse enough to be added to a code of up to 127 exactly.
template <class F>
PUMICE_INLINE F fraction_of(UInt<F> noise) {
  return to_float(as_signed(noise >> 16)) * 0x1p-16F;
}

}  // namespace pumice::PUMICE_TARGET
