// The update rules, each written once for one lane or a vector, on the CPU and on CUDA.
//
// A rule is built from the options and the step number, in double precision. `direction` advances
// the moments and returns u, of which the engine subtracts lr * u from the weight. It sees the new
// moments before they are rounded for storage.
#pragma once

#include <cmath>

#include "optim/rules/table.h"
#include "simd/generic.h"

namespace pumice::PUMICE_TARGET {

// 1 - beta^step by squaring, which unlike pow gives the same bits on every device.
PUMICE_INLINE double bias_correction(double beta, std::int64_t step) {
  double power = 1;
  for (; step > 0; step >>= 1) {
    if ((step & 1) != 0) power *= beta;
    beta *= beta;
  }
  return 1 - power;
}

// Codes store a divisor under this as zero, so an eps of 0 would then give 0 / 0.
PUMICE_INLINE float least_eps(double eps) { return static_cast<float>(::fmax(eps, 0x1p-63)); }

// average = keep * average + take * sample
struct Average {
  float keep;
  float take;

  static PUMICE_INLINE Average with_beta(double beta) {
    return {.keep = static_cast<float>(beta), .take = static_cast<float>(1 - beta)};
  }
  template <class F>
  [[nodiscard]] PUMICE_INLINE F of(F average, F sample) const {
    return fma(broadcast<F>(keep), average, sample * take);
  }
  template <class F>
  [[nodiscard]] PUMICE_INLINE F of_square(F average, F sample) const {
    return fma(sample * take, sample, average * keep);
  }
};

// gain * sqrt(square) + eps
struct Divisor {
  float gain;
  float eps;

  // Folds Adam's two bias corrections in, so that the direction is m / divisor.
  static PUMICE_INLINE Divisor for_adam(const optim::Options& options, double first_correction,
                                        double second_correction) {
    return {.gain = static_cast<float>(first_correction / ::sqrt(second_correction)),
            .eps = least_eps(first_correction * options.eps)};
  }
  template <class F>
  [[nodiscard]] PUMICE_INLINE F of(F square) const {
    return of_root(sqrt(square));
  }
  template <class F>
  [[nodiscard]] PUMICE_INLINE F of_root(F root) const {
    return fma(root, broadcast<F>(gain), broadcast<F>(eps));
  }
};

template <bool with_momentum>
struct Sgd {
  static constexpr int moment_count = with_momentum ? 1 : 0;
  Average momentum;
  Average look_ahead;

  static PUMICE_INLINE Sgd at_step(const optim::Options& options, std::int64_t step) {
    const auto mu = static_cast<float>(options.momentum);
    const bool dampens = options.always_dampens || (options.momentum != 0 && step > 1);
    return {.momentum = {.keep = mu,
                         .take = dampens ? static_cast<float>(1 - options.dampening) : 1.0F},
            .look_ahead = {.keep = options.nesterov ? mu : 1.0F,
                           .take = options.nesterov ? 1.0F : 0.0F}};
  }
  template <class F>
  PUMICE_INLINE F direction(F gradient, F* moments) const {
    if constexpr (!with_momentum) return gradient * momentum.take;
    moments[0] = momentum.of(moments[0], gradient);
    return look_ahead.of(moments[0], gradient);
  }
};

// Moments: the mean, the mean square and, for AMSGrad, the largest mean square so far.
template <bool amsgrad>
struct Adam {
  static constexpr int moment_count = amsgrad ? 3 : 2;
  Average first;
  Average second;
  Divisor divisor;

  static PUMICE_INLINE Adam at_step(const optim::Options& options, std::int64_t step) {
    const bool corrects = options.bias_correction;
    return {
        .first = {.keep = static_cast<float>(options.beta1),
                  .take = static_cast<float>(options.grad_averaging ? 1 - options.beta1 : 1)},
        .second = Average::with_beta(options.beta2),
        .divisor = Divisor::for_adam(options, corrects ? bias_correction(options.beta1, step) : 1,
                                     corrects ? bias_correction(options.beta2, step) : 1)};
  }
  template <class F>
  PUMICE_INLINE void advance(F gradient, F* moments) const {
    moments[0] = first.of(moments[0], gradient);
    moments[1] = second.of_square(moments[1], gradient);
    if constexpr (amsgrad) moments[2] = max(moments[2], moments[1]);
  }
  template <class F>
  PUMICE_INLINE F direction(F gradient, F* moments) const {
    advance(gradient, moments);
    return moments[0] / divisor.of(moments[moment_count - 1]);
  }
};

// Moments: the mean, and the decaying peak of the gradient's magnitude.
struct AdaMax {
  static constexpr int moment_count = 2;
  Average first;
  float peak_kept;
  float correction;
  float eps;

  static PUMICE_INLINE AdaMax at_step(const optim::Options& options, std::int64_t step) {
    const double correction = options.bias_correction ? bias_correction(options.beta1, step) : 1;
    return {.first = Average::with_beta(options.beta1),
            .peak_kept = static_cast<float>(options.beta2),
            .correction = static_cast<float>(correction),
            .eps = static_cast<float>(options.eps)};
  }
  template <class F>
  PUMICE_INLINE F direction(F gradient, F* moments) const {
    moments[0] = first.of(moments[0], gradient);
    moments[1] = max(moments[1] * peak_kept, abs(gradient));
    return moments[0] / ((moments[1] + eps) * correction);
  }
};

// Moments: the mean square, or the variance and the mean if centered; then the momentum.
// The variance is tracked itself, since a difference of rounded moments could turn negative.
template <bool centered, bool with_momentum>
struct RmsProp {
  static constexpr int moment_count = 1 + (centered ? 1 : 0) + (with_momentum ? 1 : 0);
  Average second;
  Average mean;
  float eps;
  float momentum;

  static PUMICE_INLINE RmsProp at_step(const optim::Options& options, std::int64_t /*step*/) {
    const double alpha = options.alpha;
    return {.second = {.keep = static_cast<float>(alpha),
                       .take = static_cast<float>((1 - alpha) * (centered ? alpha : 1))},
            .mean = Average::with_beta(alpha),
            .eps = least_eps(options.eps),
            .momentum = static_cast<float>(options.momentum)};
  }
  template <class F>
  PUMICE_INLINE F direction(F gradient, F* moments) const {
    if constexpr (centered) {
      moments[0] = second.of_square(moments[0], gradient - moments[1]);
      moments[1] = mean.of(moments[1], gradient);
    } else {
      moments[0] = second.of_square(moments[0], gradient);
    }
    const F normalized = quotient(gradient, moments);
    if constexpr (!with_momentum) return normalized;
    F& buffer = moments[moment_count - 1];
    buffer = fma(broadcast<F>(momentum), buffer, normalized);
    return buffer;
  }
  template <class F>
  PUMICE_INLINE F quotient(F gradient, const F* moments) const {
    return gradient / (sqrt(moments[0]) + eps);
  }
};

struct Adagrad {
  static constexpr int moment_count = 1;
  Divisor divisor;

  static PUMICE_INLINE Adagrad at_step(const optim::Options& options, std::int64_t step) {
    const double slowdown = 1 + (static_cast<double>(step - 1) * options.lr_decay);
    return {.divisor = {.gain = static_cast<float>(slowdown),
                        .eps = static_cast<float>(slowdown * options.eps)}};
  }
  template <class F>
  PUMICE_INLINE F direction(F gradient, F* moments) const {
    moments[0] = fma(gradient, gradient, moments[0]);
    return quotient(gradient, moments);
  }
  template <class F>
  PUMICE_INLINE F quotient(F gradient, const F* moments) const {
    return gradient / divisor.of(moments[0]);
  }
};

struct Lion {
  static constexpr int moment_count = 1;
  Average blend;
  Average momentum;

  static PUMICE_INLINE Lion at_step(const optim::Options& options, std::int64_t /*step*/) {
    return {.blend = Average::with_beta(options.beta1),
            .momentum = Average::with_beta(options.beta2)};
  }
  template <class F>
  PUMICE_INLINE F direction(F gradient, F* moments) const {
    const F blended = blend.of(moments[0], gradient);
    moments[0] = momentum.of(moments[0], gradient);
    // Zero and NaN pass through.
    return select(abs(blended) > 0.0F, with_sign_bit_of(broadcast<F>(1.0F), blended), blended);
  }
};

// Moments: the fast mean, the slow mean and the mean square.
struct AdEMAMix {
  static constexpr int moment_count = 3;
  Average fast;
  Average slow;
  Average second;
  Divisor divisor;
  float slow_weight;

  static PUMICE_INLINE AdEMAMix at_step(const optim::Options& options, std::int64_t step) {
    const auto time = static_cast<double>(step);
    const double alpha = options.alpha * (time < options.t_alpha ? time / options.t_alpha : 1);
    double beta3 = options.beta3;
    if (time < options.t_beta3) {
      // The half-life grows linearly from beta1's to beta3's.
      const double done = time / options.t_beta3;
      const double log1 = ::log(options.beta1);
      const double log3 = ::log(options.beta3);
      beta3 = ::fmin(beta3, ::exp(log1 * log3 / (((1 - done) * log3) + (done * log1))));
    }
    const double correction = bias_correction(options.beta1, step);
    return {.fast = Average::with_beta(options.beta1),
            .slow = Average::with_beta(beta3),
            .second = Average::with_beta(options.beta2),
            .divisor = Divisor::for_adam(options, correction, bias_correction(options.beta2, step)),
            .slow_weight = static_cast<float>(alpha * correction)};
  }
  template <class F>
  PUMICE_INLINE F direction(F gradient, F* moments) const {
    moments[0] = fast.of(moments[0], gradient);
    moments[1] = slow.of(moments[1], gradient);
    moments[2] = second.of_square(moments[2], gradient);
    return fma(broadcast<F>(slow_weight), moments[1], moments[0]) / divisor.of(moments[2]);
  }
};

// The factor by which a step decays the rule's first divisor: the `keep` of its average `second`.
template <class Rule>
PUMICE_INLINE float divisor_kept(const Rule& rule) {
  if constexpr (requires { rule.second; }) return rule.second.keep;
  return 1;
}

// Calls `visit` with a value of the rule's type.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visit>
PUMICE_INLINE auto with_rule(const optim::Options& options, Visit&& visit) {
  const bool momentum = options.momentum != 0;
  switch (options.rule) {
    case optim::Rule::sgd:
      return momentum || options.keeps_momentum ? visit(Sgd<true>{}) : visit(Sgd<false>{});
    case optim::Rule::adamax:
      return visit(AdaMax{});
    case optim::Rule::rmsprop:
      if (options.centered) {
        return momentum ? visit(RmsProp<true, true>{}) : visit(RmsProp<true, false>{});
      }
      return momentum ? visit(RmsProp<false, true>{}) : visit(RmsProp<false, false>{});
    case optim::Rule::adagrad:
      return visit(Adagrad{});
    case optim::Rule::lion:
      return visit(Lion{});
    case optim::Rule::ademamix:
      return visit(AdEMAMix{});
    case optim::Rule::adam:
      break;
  }
  return options.amsgrad ? visit(Adam<true>{}) : visit(Adam<false>{});
}

}  // namespace pumice::PUMICE_TARGET
