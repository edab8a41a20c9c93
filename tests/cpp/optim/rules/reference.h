// One step of one tensor in float64, as table.h and the rules' papers state it.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "optim/rules/table.h"

namespace pumice::test {

struct Element {
  double weight;
  double gradient;
  std::array<double, 3> moments;
};

// For each of the rule's moments, whether it is a divisor.
inline std::vector<bool> divisors_of(const optim::Options& options) {
  std::vector<bool> divisors;
  for (const auto& moment : optim::active_moments(options)) divisors.push_back(!moment.is_signed);
  return divisors;
}

inline double blend(double& average, double beta, double sample) {
  return average = (beta * average) + ((1 - beta) * sample);
}

inline double adam_direction(const optim::Options& o, double t, double g,
                             std::array<double, 3>& m) {
  const auto correction = [&](double beta) {
    return o.bias_correction ? 1 - std::pow(beta, t) : 1;
  };
  const bool mixes = o.rule == optim::Rule::ademamix;
  double mean = blend(m[0], o.beta1, g) / correction(o.beta1);
  double square = blend(m[mixes ? 2 : 1], o.beta2, g * g);
  if (o.amsgrad) square = m[2] = std::max(m[2], square);
  if (mixes) {
    const double done = t < o.t_beta3 ? t / o.t_beta3 : 1;
    const double beta3 =
        std::exp(1 / std::lerp(1 / std::log(o.beta1), 1 / std::log(o.beta3), done));
    mean += o.alpha * (t < o.t_alpha ? t / o.t_alpha : 1) * blend(m[1], beta3, g);
  }
  return mean / (std::sqrt(square / correction(o.beta2)) + o.eps);
}

inline double rmsprop_direction(const optim::Options& o, double g, std::array<double, 3>& m) {
  // torch's mean square is the variance plus the squared mean.
  if (o.centered) m[0] += m[1] * m[1];
  blend(m[0], o.alpha, g * g);
  if (o.centered) m[0] -= std::pow(blend(m[1], o.alpha, g), 2);
  const double normalized = g / (std::sqrt(m[0]) + o.eps);
  double& buffer = m[o.centered ? 2 : 1];
  return o.momentum == 0 ? normalized : buffer = (o.momentum * buffer) + normalized;
}

inline double sgd_direction(const optim::Options& o, double t, double g, std::array<double, 3>& m) {
  const bool dampens = o.always_dampens || (o.momentum != 0 && t > 1);
  m[0] = (o.momentum * m[0]) + (dampens ? (1 - o.dampening) * g : g);
  return o.nesterov ? g + (o.momentum * m[0]) : m[0];
}

inline double direction(const optim::Options& o, double t, double g, std::array<double, 3>& m) {
  switch (o.rule) {
    case optim::Rule::sgd:
      return sgd_direction(o, t, g, m);
    case optim::Rule::adamax:
      m[1] = std::max(o.beta2 * m[1], std::abs(g));
      return blend(m[0], o.beta1, g) / (o.bias_correction ? 1 - std::pow(o.beta1, t) : 1) /
             (m[1] + o.eps);
    case optim::Rule::rmsprop:
      return rmsprop_direction(o, g, m);
    case optim::Rule::adagrad:
      m[0] += g * g;
      return g / (1 + ((t - 1) * o.lr_decay)) / (std::sqrt(m[0]) + o.eps);
    case optim::Rule::lion: {
      const double blended = std::lerp(g, m[0], o.beta1);
      blend(m[0], o.beta2, g);
      return blended == 0 ? 0 : std::copysign(1, blended);
    }
    default:
      return adam_direction(o, t, g, m);
  }
}

inline double trust_ratio(const optim::Options& o, double weights, double divisor, double decay) {
  const double limit = o.trust_coefficient * weights;
  if (o.trust == optim::Trust::clip) return divisor > limit ? limit / divisor : 1;
  if (weights == 0 || divisor == 0 || o.max_weight_norm == 0) return 1;
  if (o.trust == optim::Trust::lamb) return std::min(weights, o.max_weight_norm) / divisor;
  return o.trust == optim::Trust::lars ? limit / (divisor + (decay * weights)) : 1;
}

// Gradients come unscaled and clipped. Returns the square of the trust ratio's divisor.
inline double reference_step(const optim::Options& o, double t, std::vector<Element>& elements) {
  using optim::Trust;
  const double coupled = o.decoupled_weight_decay ? 0 : o.weight_decay;
  const double decoupled = o.weight_decay - coupled;
  const auto norm = [&](auto value_of) {
    double sum = 0;
    for (const Element& each : elements) {
      if (const double x = value_of(each); std::isfinite(x)) sum += x * x;
    }
    return std::sqrt(sum);
  };
  const auto advance = [&](Element& each, double gain) {
    const double g = (o.maximize ? -each.gradient : each.gradient) + (coupled * each.weight);
    return direction(o, t, gain * g, each.moments);
  };
  const double weights = norm([](const Element& each) { return each.weight; });
  const double divisor = norm([&](Element each) {
    if (o.trust == Trust::lars) return each.gradient;
    if (o.trust == Trust::none) return 0.0;
    return advance(each, 1) + (o.trust == Trust::lamb ? decoupled * each.weight : 0);
  });

  const double rate = o.lr * trust_ratio(o, weights, divisor, coupled);
  const double shrink = (o.trust == Trust::lamb ? rate : o.lr) * decoupled;
  for (Element& each : elements) {
    if (o.skip_zeros && each.gradient == 0) continue;
    const double move = o.trust == Trust::lars ? advance(each, rate) : rate * advance(each, 1);
    each.weight -= move + (shrink * each.weight);
  }
  return divisor * divisor;
}

}  // namespace pumice::test
