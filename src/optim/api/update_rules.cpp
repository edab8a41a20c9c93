#include "optim/api/update_rules.h"

#include "core/checks.h"
#include "pumice/error.h"

namespace pumice::optim {
namespace {

constexpr MomentKind mean{"exp_avg", true};
constexpr MomentKind square{"exp_avg_sq", false};
constexpr MomentKind momentum{"momentum_buffer", true};

template <class Settings>
Recipe basic(const char* name, Rule rule, const Settings& settings) {
  Recipe recipe{
      .name = name,
      .options = {.rule = rule, .lr = settings.lr, .weight_decay = settings.weight_decay}};
  if constexpr (requires { settings.eps; }) recipe.options.eps = settings.eps;
  if constexpr (requires { settings.beta1; }) {
    recipe.options.beta1 = settings.beta1;
    recipe.options.beta2 = settings.beta2;
  }
  return recipe;
}

template <class Settings>
Recipe adam(const char* name, const Settings& settings, bool decoupled, bool amsgrad) {
  Recipe recipe = basic(name, Rule::adam, settings);
  recipe.options.decoupled_weight_decay = decoupled;
  recipe.options.amsgrad = amsgrad;
  recipe.moments = {mean, square};
  if (amsgrad) recipe.moments.push_back({"max_exp_avg_sq", false});
  return recipe;
}

template <class Settings>
Recipe sgd(const char* name, const Settings& settings) {
  Recipe recipe = basic(name, Rule::sgd, settings);
  recipe.options.momentum = settings.momentum;
  recipe.options.dampening = settings.dampening;
  recipe.options.nesterov = settings.nesterov;
  if (settings.momentum != 0) recipe.moments.push_back(momentum);
  return recipe;
}

Recipe translate(const Adam& rule) { return adam("Adam", rule, false, rule.amsgrad); }
Recipe translate(const AdamW& rule) { return adam("AdamW", rule, true, rule.amsgrad); }
Recipe translate(const SGD& rule) { return sgd("SGD", rule); }

Recipe translate(const RMSprop& rule) {
  Recipe recipe = basic("RMSprop", Rule::rmsprop, rule);
  recipe.options.alpha = rule.alpha;
  recipe.options.momentum = rule.momentum;
  recipe.options.centered = rule.centered;
  recipe.moments.push_back({rule.centered ? "variance" : "square_avg", false});
  if (rule.centered) recipe.moments.push_back({"grad_avg", true});
  if (rule.momentum != 0) recipe.moments.push_back(momentum);
  return recipe;
}

Recipe translate(const Adagrad& rule) {
  Recipe recipe = basic("Adagrad", Rule::adagrad, rule);
  recipe.options.lr_decay = rule.lr_decay;
  recipe.moments.push_back({"sum", false});
  return recipe;
}

Recipe translate(const Lion& rule) {
  Recipe recipe = basic("Lion", Rule::lion, rule);
  recipe.options.decoupled_weight_decay = true;
  recipe.moments.push_back(mean);
  return recipe;
}

Recipe translate(const LAMB& rule) {
  Recipe recipe = adam("LAMB", rule, true, false);
  recipe.options.trust = Trust::lamb;
  recipe.options.bias_correction = rule.bias_correction;
  return recipe;
}

Recipe translate(const LARS& rule) {
  Recipe recipe = sgd("LARS", rule);
  recipe.options.trust = Trust::lars;
  recipe.options.trust_coefficient = rule.trust_coefficient;
  return recipe;
}

Recipe translate(const AdEMAMix& rule) {
  Recipe recipe = basic("AdEMAMix", Rule::ademamix, rule);
  recipe.options.beta3 = rule.beta3;
  recipe.options.alpha = rule.alpha;
  recipe.options.t_alpha = rule.t_alpha;
  recipe.options.t_beta3 = rule.t_beta3;
  recipe.options.decoupled_weight_decay = true;
  recipe.moments = {mean, {"exp_avg_slow", true}, square};
  return recipe;
}

// The engine would name them as Python does, where beta2 is betas[1].
void check_betas(const Recipe& recipe) {
  const Options& options = recipe.options;
  const auto check = [&](const char* name, double beta, bool is_warmed_up) {
    if (beta < 1 && (is_warmed_up ? beta > 0 : beta >= 0)) return;
    throw ArgumentError(recipe.name, name, is_warmed_up ? "in (0, 1) with t_beta3" : "in [0, 1)",
                        number_text(beta));
  };
  check("beta1", options.beta1, options.t_beta3 > 0);
  check("beta2", options.beta2, false);
  check("beta3", options.beta3, options.t_beta3 > 0);
}

}  // namespace

Recipe recipe_for(const UpdateRule& rule) {
  Recipe recipe = std::visit([](const auto& each) { return translate(each); }, rule);
  check_betas(recipe);
  check_options(recipe.name, recipe.options);
  return recipe;
}

}  // namespace pumice::optim
