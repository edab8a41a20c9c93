// The parts of a step that the CPU and CUDA kernels share: all of its arithmetic.
#pragma once

#include "formats/noise.h"
#include "optim/engine/codecs.h"
#include "optim/engine/scaled_weight.h"
#include "optim/engine/step_job.h"
#include "optim/rules/formulas.h"

namespace pumice::PUMICE_TARGET {

enum class Pass : std::uint8_t { probe, update };

PUMICE_INLINE Rounding rounding_for(const optim::StepJob& job, const optim::Factors& factors,
                                    int moment, std::int64_t tile) {
  return {.noise = {factors.noise_key, tile},
          .root_kept = moment == job.divisor ? factors.root_kept : 0};
}

// A 16-bit weight's noise also depends on its tile's weights and gradients, through the sum of
// their `fingerprint`s. Otherwise an optimizer that is made anew every few steps would repeat its
// noise, and the weights that it rounds back would never move.
PUMICE_INLINE TileNoise weight_noise(const optim::Factors& factors, std::int64_t tile,
                                     std::uint32_t weight_sum, std::uint32_t gradient_sum) {
  // Without the gradient's exponent, a loss scale changes nothing.
  const std::uint64_t contents = (weight_sum & 0x7FFFF) | ((gradient_sum & 0x3FF) << 19);
  return {factors.noise_key + contents + (std::uint64_t{1} << 32), tile};
}

// The bits that float16 has.
template <class F>
PUMICE_INLINE UInt<F> fingerprint(F x) {
  return to_bits(x) >> 13;
}

PUMICE_INLINE float learning_rate(const optim::StepJob& job) {
  return job.lr != nullptr ? *job.lr : static_cast<float>(job.options.lr);
}

PUMICE_INLINE void apply_trust(const optim::StepJob& job, int index,
                               optim::TrustSums<double> sums) {
  const optim::Options& options = job.options;
  optim::Factors& factors = job.factors[index];
  if (float* report = job.list.entries[index].squared_update_norm; report != nullptr) {
    *report = static_cast<float>(sums.divisor);
  }
  const double weight = ::sqrt(sums.weight);
  const double divisor = ::sqrt(sums.divisor);
  const bool defined = weight > 0 && divisor > 0;
  if (options.trust == optim::Trust::lars) {
    const double ratio =
        defined ? options.trust_coefficient * weight / (divisor + (factors.coupled_decay * weight))
                : 1;
    const auto gain = static_cast<float>(factors.step_size * ratio);
    factors.gradient_gain *= gain;
    factors.coupled_decay *= gain;
    factors.step_size = 1;
  } else if (defined && options.trust == optim::Trust::lamb) {
    const double capped = ::fmin(weight, options.max_weight_norm);
    const auto ratio = static_cast<float>(capped > 0 ? capped / divisor : 1);
    factors.step_size *= ratio;
    factors.shrink *= ratio;
  } else if (divisor > 0 && options.trust == optim::Trust::clip) {
    factors.step_size *=
        static_cast<float>(::fmin(1.0, options.trust_coefficient * weight / divisor));
  }
}

PUMICE_INLINE void begin_step(const optim::StepJob& job, int index) {
  const optim::ParameterEntry& entry = job.list.entries[index];
  const optim::Options& options = job.options;
  optim::Factors& factors = job.factors[index];
  factors.skipped = job.skip != nullptr && *job.skip != 0;
  if (job.only_measures) job.trust_sums[index] = {};
  if (factors.skipped) return;

  const std::int64_t step = entry.step_counter != nullptr ? *entry.step_counter + 1 : entry.step;
  if (entry.step_counter != nullptr && !job.only_measures) *entry.step_counter = step;
  factors.noise_key = derive_key(derive_key(0, entry.identity), step);

  double gain = options.maximize ? -1 : 1;
  if (job.loss_scale != nullptr) gain /= *job.loss_scale;
  if (entry.clip_factor != nullptr) gain *= *entry.clip_factor;
  if (entry.gradient_scale != nullptr) gain *= *entry.gradient_scale;
  factors.gradient_gain = static_cast<float>(gain);
  if (entry.weight_scale != nullptr) ScaledWeight::begin(job, entry, factors);

  const auto decay = static_cast<float>(options.weight_decay);
  factors.step_size = learning_rate(job);
  factors.coupled_decay = options.decoupled_weight_decay ? 0 : decay;
  factors.shrink = options.decoupled_weight_decay ? factors.step_size * decay : 0;
  with_rule(options, [&](auto kind) {
    const auto rule = decltype(kind)::at_step(options, step);
    static_assert(sizeof rule <= sizeof factors.rule);
    memcpy(factors.rule, &rule, sizeof rule);
    factors.root_kept = sqrt(divisor_kept(rule));
  });
  if (job.trust_sums != nullptr && !job.only_measures) {
    apply_trust(job, index, job.trust_sums[index]);
  }
}

PUMICE_INLINE void take_probed_sums(const optim::StepJob& job, int index,
                                    optim::TrustSums<double> sums) {
  if (job.only_measures) job.trust_sums[index] = sums;
  if (job.trust_sums == nullptr) apply_trust(job, index, sums);
}

// Afterwards the state holds the new scale, and the spare one the old.
PUMICE_INLINE void trade_wide_scale(const optim::StepJob& job, const optim::MomentEntry& moment,
                                    std::int64_t index) {
  float& spare = job.spare_scales[moment.first_spare + index];
  const float largest = spare;
  spare = moment.scales[index];
  moment.scales[index] = wide_scale_for(largest);
}

PUMICE_INLINE float& spare_scale(const optim::StepJob& job, const optim::MomentEntry& moment,
                                 std::int64_t tile) {
  return job.spare_scales[moment.first_spare + (tile >> moment.scale_shift)];
}

template <Pass pass>
PUMICE_INLINE float old_scale(const optim::StepJob& job, const optim::MomentEntry& moment,
                              std::int64_t tile) {
  const bool traded = pass == Pass::update && moment.has_wide_scales();
  return traded ? spare_scale(job, moment, tile) : moment.scale_of(tile);
}

// One tensor's step, for one lane or a vector of elements.
template <class Rule>
class ElementStep {
 public:
  PUMICE_INLINE ElementStep(const optim::Options& options, const optim::Factors& factors)
      : gradient_gain_(factors.gradient_gain),
        coupled_decay_(factors.coupled_decay),
        descent_(-factors.step_size),
        weight_kept_(1 - factors.shrink),
        decay_in_norm_(options.trust == optim::Trust::lamb && options.decoupled_weight_decay
                           ? static_cast<float>(options.weight_decay)
                           : 0.0F),
        couples_decay_(to_bits(factors.coupled_decay) << 1 != 0),
        measures_gradient_(options.trust == optim::Trust::lars),
        skips_zeros_(options.skip_zeros),
        skips_non_finite_(options.skip_non_finite),
        norm_omits_decay_(options.norm_omits_decay),
        numerator_omits_decay_(options.numerator_omits_decay) {
    memcpy(&rule_, factors.rule, sizeof rule_);
  }

  [[nodiscard]] PUMICE_INLINE const Rule& rule() const { return rule_; }

  [[nodiscard]] PUMICE_INLINE bool couples_decay() const { return couples_decay_; }

  // What the rule takes for the gradient. Without the test, an infinite weight, as in a mask, would
  // turn into NaN; it is an argument so that a loop can have it settled beforehand.
  template <class F>
  [[nodiscard]] PUMICE_INLINE F input(F weight, F gradient, bool couples_decay) const {
    const F scaled = gradient * gradient_gain_;
    return couples_decay ? fma(broadcast<F>(coupled_decay_), weight, scaled) : scaled;
  }

  template <class F>
  [[nodiscard]] PUMICE_INLINE F moved(F weight, F direction) const {
    return fma(broadcast<F>(descent_), direction, weight * weight_kept_);
  }

  // Advances the moments and returns the new weight.
  template <class F>
  PUMICE_INLINE F update(F weight, F gradient, F* moments) const {
    F result = moved(weight, direction(weight, gradient, moments));
    if (skips_non_finite_)
      result = select(magnitude_bits(gradient) < infinity_bits, result, weight);
    return skips_zeros_ ? select(gradient == 0.0F, weight, result) : result;
  }

  // Advances the moments and adds to the sums.
  template <class F>
  PUMICE_INLINE void probe(F weight, F gradient, F* moments, optim::TrustSums<F>& sums) const {
    F spare[optim::max_moments]{moments[0]};
    F update = fma(broadcast<F>(decay_in_norm_), weight, direction(weight, gradient, moments));
    if constexpr (Rule::moment_count == 1) {
      if (norm_omits_decay_) update = rule_.direction(gradient * gradient_gain_, spare);
    }
    add_square(sums.weight, weight);
    add_square(sums.divisor, measures_gradient_ ? gradient * gradient_gain_ : update);
  }

 private:
  template <class F>
  static PUMICE_INLINE void add_square(F& sum, F x) {
    sum = select(magnitude_bits(x) < infinity_bits, fma(x, x, sum), sum);
  }

  template <class F>
  PUMICE_INLINE F advance(F weight, F gradient, F* moments) const {
    const F result = rule_.direction(input(weight, gradient, couples_decay_), moments);
    if constexpr (Rule::moment_count == 1 && requires { rule_.quotient(gradient, moments); }) {
      if (numerator_omits_decay_) return rule_.quotient(gradient * gradient_gain_, moments);
    }
    return result;
  }

  template <class F>
  PUMICE_INLINE F direction(F weight, F gradient, F* moments) const {
    if (!skips_zeros_) return advance(weight, gradient, moments);

    F advanced[optim::max_moments]{};
    for (int m = 0; m < Rule::moment_count; ++m) advanced[m] = moments[m];
    const F result = advance(weight, gradient, advanced);
    for (int m = 0; m < Rule::moment_count; ++m) {
      moments[m] = select(gradient == 0.0F, moments[m], advanced[m]);
    }
    return result;
  }

  Rule rule_{};
  float gradient_gain_;
  float coupled_decay_;
  float descent_;
  float weight_kept_;
  float decay_in_norm_;
  // Tested as an integer: a float comparison would be repeated in the loop, on the vector units.
  bool couples_decay_;
  bool measures_gradient_;
  bool skips_zeros_;
  bool skips_non_finite_;
  bool norm_omits_decay_;
  bool numerator_omits_decay_;
};

}  // namespace pumice::PUMICE_TARGET
