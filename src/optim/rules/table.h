// What an optimizer step computes. For each weight w with gradient g, in this order:
//
//   g = g / loss_scale * clip_factor, negated to maximize
//   g += weight_decay * w                          if the decay is coupled
//   u = the rule's direction, from g and the moments, which it also advances
//   w -= lr * (trust * u + weight_decay * w)       the last term if the decay is decoupled
#pragma once

#include <cstdint>
#include <limits>
#include <string_view>

namespace pumice::optim {

// `assign` stores the gradient as the one moment and leaves the weight: it encodes state.
enum class Rule : std::uint8_t { sgd, adam, rmsprop, adagrad, lion, ademamix, assign, adamax };

// A factor for each tensor, from whole-tensor norms. It is 1 where a norm is zero.
enum class Trust : std::uint8_t {
  none,
  lamb,  // min(|w|, max_weight_norm) / |u + weight_decay * w|, which scales the decay too
  lars,  // coefficient * |w| / (|g| + weight_decay * |w|); it and lr scale g ahead of the rule
  clip,  // min(1, coefficient * |w| / |u|), bitsandbytes' max_unorm
};

// Fields are named as torch's arguments are. A rule reads only its own.
struct Options {
  Rule rule = Rule::adam;
  Trust trust = Trust::none;
  double lr = 0;
  double weight_decay = 0;
  double eps = 0;
  double beta1 = 0;
  double beta2 = 0;
  double beta3 = 0;
  double momentum = 0;
  double dampening = 0;
  double alpha = 0;  // RMSprop's smoothing, or the weight of AdEMAMix's slow average
  double lr_decay = 0;
  double t_alpha = 0;  // AdEMAMix's warm-ups, in steps; 0 for none
  double t_beta3 = 0;
  double trust_coefficient = 0;
  double max_weight_norm = std::numeric_limits<double>::infinity();
  bool decoupled_weight_decay = false;
  bool bias_correction = true;
  bool grad_averaging = true;  // if not, Adam's mean takes the whole gradient, not 1 - beta1 of it
  bool nesterov = false;
  bool always_dampens = false;  // also in SGD's first step, and without momentum
  bool keeps_momentum = false;  // SGD has its moment even while the momentum is 0
  bool amsgrad = false;
  bool centered = false;
  bool maximize = false;
  bool skip_zeros = false;  // elements whose gradient is zero keep their weight and moments
};

// Throws an ArgumentError that names `op`.
void check_options(std::string_view op, const Options& options);

}  // namespace pumice::optim
