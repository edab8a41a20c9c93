#include "optim/api/update_rules.h"

#include "core/checks.h"
#include "pumice/error.h"

namespace pumice::optim {
namespace {

const char* name_of(const Adam& /*rule*/) { return "Adam"; }
const char* name_of(const AdamW& /*rule*/) { return "AdamW"; }
const char* name_of(const SGD& /*rule*/) { return "SGD"; }
const char* name_of(const RMSprop& /*rule*/) { return "RMSprop"; }
const char* name_of(const Adagrad& /*rule*/) { return "Adagrad"; }
const char* name_of(const Lion& /*rule*/) { return "Lion"; }
const char* name_of(const LAMB& /*rule*/) { return "LAMB"; }
const char* name_of(const LARS& /*rule*/) { return "LARS"; }
const char* name_of(const AdEMAMix& /*rule*/) { return "AdEMAMix"; }

template <class Settings>
void copy_fields(const Settings& from, Options& to) {
  to.lr = from.lr;
  to.weight_decay = from.weight_decay;
  if constexpr (requires { from.eps; }) to.eps = from.eps;
  if constexpr (requires { from.beta1; }) to.beta1 = from.beta1;
  if constexpr (requires { from.beta2; }) to.beta2 = from.beta2;
  if constexpr (requires { from.beta3; }) to.beta3 = from.beta3;
  if constexpr (requires { from.momentum; }) to.momentum = from.momentum;
  if constexpr (requires { from.dampening; }) to.dampening = from.dampening;
  if constexpr (requires { from.alpha; }) to.alpha = from.alpha;
  if constexpr (requires { from.lr_decay; }) to.lr_decay = from.lr_decay;
  if constexpr (requires { from.t_alpha; }) to.t_alpha = from.t_alpha;
  if constexpr (requires { from.t_beta3; }) to.t_beta3 = from.t_beta3;
  if constexpr (requires { from.trust_coefficient; }) to.trust_coefficient = from.trust_coefficient;
  if constexpr (requires { from.bias_correction; }) to.bias_correction = from.bias_correction;
  if constexpr (requires { from.nesterov; }) to.nesterov = from.nesterov;
  if constexpr (requires { from.amsgrad; }) to.amsgrad = from.amsgrad;
  if constexpr (requires { from.centered; }) to.centered = from.centered;
}

// The engine would name them as Python does, where beta2 is betas[1].
void check_betas(std::string_view op, const Options& options) {
  const auto check = [&](const char* name, double beta, bool is_warmed_up) {
    if (beta < 1 && (is_warmed_up ? beta > 0 : beta >= 0)) return;
    throw ArgumentError(op, name, is_warmed_up ? "in (0, 1) with t_beta3" : "in [0, 1)",
                        number_text(beta));
  };
  check("beta1", options.beta1, options.t_beta3 > 0);
  check("beta2", options.beta2, false);
  check("beta3", options.beta3, options.t_beta3 > 0);
}

}  // namespace

const RuleRow& row_of(const UpdateRule& rule) {
  return rule_named(std::visit([](const auto& each) { return name_of(each); }, rule));
}

Options options_of(const UpdateRule& rule) {
  const RuleRow& row = row_of(rule);
  Options options = row.defaults;
  std::visit([&](const auto& each) { copy_fields(each, options); }, rule);
  check_betas(row.name, options);
  check_options(row.name, options);
  return options;
}

}  // namespace pumice::optim
