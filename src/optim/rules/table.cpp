#include "optim/rules/table.h"

#include <cmath>

#include "core/checks.h"
#include "pumice/error.h"

namespace pumice::optim {

void check_options(std::string_view op, const Options& options) {
  const auto require = [op](bool holds, const char* name, const char* expected, double value) {
    if (!holds) throw ArgumentError(op, name, expected, number_text(value));
  };
  const auto not_negative = [&](const char* name, double value) {
    require(value >= 0 && std::isfinite(value), name, "finite and not negative", value);
  };
  const auto below_one = [&](const char* name, double value) {
    require(value >= 0 && value < 1, name, "in [0, 1)", value);
  };
  not_negative("lr", options.lr);
  not_negative("weight_decay", options.weight_decay);
  not_negative("eps", options.eps);
  not_negative("momentum", options.momentum);
  not_negative("alpha", options.alpha);
  not_negative("lr_decay", options.lr_decay);
  not_negative("t_alpha", options.t_alpha);
  not_negative("t_beta3", options.t_beta3);
  below_one("betas[0]", options.beta1);
  below_one("betas[1]", options.beta2);
  below_one("betas[2]", options.beta3);
  require(std::isfinite(options.dampening), "dampening", "finite", options.dampening);
  require(options.max_weight_norm >= 0, "max_weight_norm", "not negative", options.max_weight_norm);
  if (options.rule == Rule::rmsprop) {
    require(options.alpha <= 1, "alpha", "in [0, 1]", options.alpha);
  }
  if (options.nesterov) {
    require(options.momentum > 0, "momentum", "positive with nesterov", options.momentum);
    require(options.dampening == 0, "dampening", "0 with nesterov", options.dampening);
  }
  if (options.t_beta3 > 0) {
    require(options.beta1 > 0, "betas[0]", "positive with t_beta3", options.beta1);
    require(options.beta3 > 0, "betas[2]", "positive with t_beta3", options.beta3);
  }
  if (options.trust == Trust::lars || options.trust == Trust::clip) {
    require(options.trust_coefficient > 0 && std::isfinite(options.trust_coefficient),
            options.trust == Trust::lars ? "trust_coefficient" : "max_unorm", "finite and positive",
            options.trust_coefficient);
  }
}

}  // namespace pumice::optim
