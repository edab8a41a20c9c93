// Weights stored as float16 under one scale for the whole tensor.
//
// The new scale depends on every new weight, yet it changes only when the largest crosses a power
// of two. So a tile is stored under the scale that the old weights called for, or under its own if
// it has outgrown that. A later pass settles the tiles whose scale is not the final one: usually
// none.
#pragma once

#include "formats/fp8.h"
#include "optim/engine/step_job.h"

namespace pumice::PUMICE_TARGET {

// An element that is not finite has no say in the scale of the others.
template <class F>
PUMICE_INLINE Int<F> finite_magnitude_bits(F x) {
  const Int<F> bits = magnitude_bits(x);
  return select(bits < infinity_bits, bits, Int<F>{});
}

class ScaledWeight {
 public:
  PUMICE_INLINE ScaledWeight(const optim::StepJob& job, const optim::ParameterEntry& entry,
                             const optim::Factors& factors)
      : peak_(job.tile_scales + entry.first_tile_scale),
        expected_scale_(factors.expected_weight_scale) {}

  static PUMICE_INLINE void begin(const optim::StepJob& job, const optim::ParameterEntry& entry,
                                  optim::Factors& factors) {
    const float amax = *entry.weight_amax;
    factors.weight_scale = *entry.weight_scale;
    // Weights of zero say nothing of the new ones, so every tile then picks its own scale.
    factors.expected_weight_scale =
        finite_magnitude_bits(amax) > 0 ? ScaledFloat16::scale_for(amax) : 0x1p-126F;
    job.tile_scales[entry.first_tile_scale] = 0;
  }

  // For a tile whose largest finite magnitude is given.
  [[nodiscard]] PUMICE_INLINE float scale_for(float largest) const {
    const bool fits = largest <= expected_scale_ * ScaledFloat16::largest;
    return fits ? expected_scale_ : ScaledFloat16::scale_for(largest);
  }

  // The tensor's largest finite magnitude as stored, once every tile has raised it.
  [[nodiscard]] PUMICE_INLINE float& peak() const { return *peak_; }
  [[nodiscard]] PUMICE_INLINE float& tile_scale(std::int64_t tile) const { return peak_[1 + tile]; }

  [[nodiscard]] PUMICE_INLINE float final_scale() const { return ScaledFloat16::scale_for(peak()); }
  // A tile that just outgrew the expected scale may have been rounded down to its very limit.
  [[nodiscard]] PUMICE_INLINE bool is_settled() const {
    return final_scale() == expected_scale_ && peak() < expected_scale_ * ScaledFloat16::largest;
  }

  // Exact, but for values that become subnormal: 2^-29 of the largest, or less.
  template <class F>
  static PUMICE_INLINE F settled(F stored, float tile_scale, float final_scale) {
    return (stored * tile_scale) * inverse_of_power(final_scale);
  }

  PUMICE_INLINE void publish(const optim::ParameterEntry& entry) const {
    *entry.weight_scale = final_scale();
    *entry.weight_amax = peak();
  }

 private:
  float* peak_;
  float expected_scale_;
};

}  // namespace pumice::PUMICE_TARGET
