// The table of update rules and of their options, which Python and the C++ Optimizer both read.
//
// For each weight w with gradient g, a step computes in this order:
//
//   g = g / loss_scale * clip_factor, negated to maximize
//   g += weight_decay * w                          if the decay is coupled
//   u = the rule's direction, from g and the moments, which it also advances
//   w -= lr * (trust * u + weight_decay * w)       the last term if the decay is decoupled
#pragma once

#include <cstdint>
#include <limits>
#include <string_view>
#include <variant>
#include <vector>

namespace pumice::optim {

// The formulas of formulas.h.
enum class Rule : std::uint8_t { sgd, adam, rmsprop, adagrad, lion, ademamix, adamax };

// A factor for each tensor, from whole-tensor norms. It is 1 where its divisor is zero, and for
// `lamb` and `lars` also where the weight is.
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
  // What some of bitsandbytes' CUDA kernels do.
  bool skip_non_finite = false;        // elements whose gradient is inf or NaN keep their weight
  bool norm_omits_decay = false;       // one moment: |u| is taken as if there were no coupled decay
  bool numerator_omits_decay = false;  // RMSprop, Adagrad: coupled decay enters only the divisor
};

enum class Range : std::uint8_t { any, finite, not_negative, finite_not_negative, below_one };

struct OptionField {
  const char* name;
  std::variant<double Options::*, bool Options::*> member;
  Range range = Range::any;
  const char* name_in_errors = name;
};

// Every number and flag of `Options`.
inline const std::vector<OptionField>& option_fields() {
  static const std::vector<OptionField> fields{
      {"lr", &Options::lr, Range::finite_not_negative},
      {"weight_decay", &Options::weight_decay, Range::finite_not_negative},
      {"eps", &Options::eps, Range::finite_not_negative},
      {"momentum", &Options::momentum, Range::finite_not_negative},
      {"alpha", &Options::alpha, Range::finite_not_negative},
      {"lr_decay", &Options::lr_decay, Range::finite_not_negative},
      {"t_alpha", &Options::t_alpha, Range::finite_not_negative},
      {"t_beta3", &Options::t_beta3, Range::finite_not_negative},
      {"beta1", &Options::beta1, Range::below_one, "betas[0]"},
      {"beta2", &Options::beta2, Range::below_one, "betas[1]"},
      {"beta3", &Options::beta3, Range::below_one, "betas[2]"},
      {"dampening", &Options::dampening, Range::finite},
      {"max_weight_norm", &Options::max_weight_norm, Range::not_negative},
      {"trust_coefficient", &Options::trust_coefficient},
      {"decoupled_weight_decay", &Options::decoupled_weight_decay},
      {"bias_correction", &Options::bias_correction},
      {"grad_averaging", &Options::grad_averaging},
      {"nesterov", &Options::nesterov},
      {"always_dampens", &Options::always_dampens},
      {"keeps_momentum", &Options::keeps_momentum},
      {"amsgrad", &Options::amsgrad},
      {"centered", &Options::centered},
      {"maximize", &Options::maximize},
      {"skip_zeros", &Options::skip_zeros},
      {"skip_non_finite", &Options::skip_non_finite},
      {"norm_omits_decay", &Options::norm_omits_decay},
      {"numerator_omits_decay", &Options::numerator_omits_decay},
  };
  return fields;
}

// What a moment asks of its format. engine/state_formats.h has one for each.
enum class Demand : std::uint8_t {
  ordinary,      // a divisor, or a mean with a short memory that can be measured against one
  fine_divisor,  // a sum or a maximum, in which rounding errors never fade
  fine_mean,     // has no divisor, so each element needs an exponent of its own
  long_mean,     // remembers thousands of steps, or is subtracted from the gradient
};
constexpr int demand_count = 4;

template <Demand demand>
constexpr Demand always(const Options& /*options*/) {
  return demand;
}

struct MomentKind {
  const char* name;  // its key in checkpoints
  bool is_signed;    // if not, it is a divisor, and is never negative
  Demand (*demand)(const Options&) = always<Demand::ordinary>;
  bool (*is_kept)(const Options&) = nullptr;  // null if every setting keeps it
};

struct RuleRow {
  const char* name;
  Options defaults;
  // The fields that a user may set, beside the `common_settings`.
  std::vector<std::string_view> settings;
  // In the formula's order.
  std::vector<MomentKind> moments;
  // False if a checkpoint may lack the step count, as that of torch's SGD does.
  bool needs_step = true;
};

constexpr std::string_view common_settings[] = {"lr", "weight_decay", "maximize"};

// The first row of each formula lists all the moments it can have.
inline const std::vector<RuleRow>& rule_table() {
  using enum Demand;
  // A mean that outlasts its divisor has no bound beside it, once a gradient pauses.
  constexpr MomentKind mean{
      "exp_avg", true, [](const Options& o) { return o.beta1 > o.beta2 ? fine_mean : ordinary; }};
  constexpr MomentKind square{"exp_avg_sq", false,
                              [](const Options& o) { return o.amsgrad ? fine_divisor : ordinary; }};
  constexpr MomentKind lone_mean{"exp_avg", true, always<fine_mean>};
  constexpr MomentKind largest_square{"max_exp_avg_sq", false, always<fine_divisor>,
                                      [](const Options& o) { return o.amsgrad; }};
  constexpr MomentKind momentum{"momentum_buffer", true, always<fine_mean>, [](const Options& o) {
                                  return o.momentum != 0 ||
                                         (o.rule == Rule::sgd && o.keeps_momentum);
                                }};
  // clang-format off
  static const std::vector<RuleRow> rows{
      {.name = "Adam",
       .defaults = {.rule = Rule::adam, .lr = 1e-3, .eps = 1e-8, .beta1 = 0.9, .beta2 = 0.999},
       .settings = {"beta1", "beta2", "eps", "amsgrad", "decoupled_weight_decay"},
       .moments = {mean, square, largest_square}},
      {.name = "AdamW",
       .defaults = {.rule = Rule::adam, .lr = 1e-3, .weight_decay = 1e-2, .eps = 1e-8,
                    .beta1 = 0.9, .beta2 = 0.999, .decoupled_weight_decay = true},
       .settings = {"beta1", "beta2", "eps", "amsgrad"},
       .moments = {mean, square, largest_square}},
      {.name = "SGD",
       .defaults = {.rule = Rule::sgd, .lr = 1e-3},
       .settings = {"momentum", "dampening", "nesterov"},
       .moments = {momentum},
       .needs_step = false},
      {.name = "RMSprop",
       .defaults = {.rule = Rule::rmsprop, .lr = 1e-2, .eps = 1e-8, .alpha = 0.99},
       .settings = {"alpha", "eps", "momentum", "centered"},
       .moments = {{"square_avg", false, always<ordinary>, [](const Options& o) { return !o.centered; }},
                   {"variance", false, always<ordinary>, [](const Options& o) { return o.centered; }},
                   {"grad_avg", true, always<long_mean>, [](const Options& o) { return o.centered; }},
                   momentum}},
      {.name = "Adagrad",
       .defaults = {.rule = Rule::adagrad, .lr = 1e-2, .eps = 1e-10},
       .settings = {"lr_decay", "eps"},
       .moments = {{"sum", false, always<fine_divisor>}}},
      {.name = "Lion",
       .defaults = {.rule = Rule::lion, .lr = 1e-4, .beta1 = 0.9, .beta2 = 0.99,
                    .decoupled_weight_decay = true},
       .settings = {"beta1", "beta2"},
       .moments = {lone_mean},
       .needs_step = false},
      {.name = "LAMB",
       .defaults = {.rule = Rule::adam, .trust = Trust::lamb, .lr = 1e-3, .weight_decay = 1e-2,
                    .eps = 1e-6, .beta1 = 0.9, .beta2 = 0.999, .decoupled_weight_decay = true},
       .settings = {"beta1", "beta2", "eps", "bias_correction"},
       .moments = {mean, square}},
      {.name = "LARS",
       .defaults = {.rule = Rule::sgd, .trust = Trust::lars, .lr = 1, .momentum = 0.9,
                    .trust_coefficient = 1e-3},
       .settings = {"momentum", "dampening", "nesterov", "trust_coefficient"},
       .moments = {momentum},
       .needs_step = false},
      {.name = "AdEMAMix",
       .defaults = {.rule = Rule::ademamix, .lr = 1e-3, .weight_decay = 1e-2, .eps = 1e-8,
                    .beta1 = 0.9, .beta2 = 0.999, .beta3 = 0.9999, .alpha = 5,
                    .decoupled_weight_decay = true},
       .settings = {"beta1", "beta2", "beta3", "alpha", "t_alpha", "t_beta3", "eps"},
       .moments = {mean, {"exp_avg_slow", true, always<long_mean>}, square}},
      {.name = "Adamax",
       .defaults = {.rule = Rule::adamax, .lr = 2e-3, .eps = 1e-8, .beta1 = 0.9, .beta2 = 0.999},
       .settings = {"beta1", "beta2", "eps", "bias_correction"},
       .moments = {lone_mean, {"exp_inf", false, always<fine_divisor>}}},
  };
  // clang-format on
  return rows;
}

// Throws an ArgumentError if the table has no such row.
const RuleRow& rule_named(std::string_view name);

// Any moment that the formula can have. Throws an ArgumentError if it has no such one.
const MomentKind& moment_named(const Options& options, std::string_view name);

// The moments that a step with these options takes, in order.
std::vector<MomentKind> active_moments(const Options& options);

// Throws an ArgumentError that names `op`.
void check_options(std::string_view op, const Options& options);

}  // namespace pumice::optim
