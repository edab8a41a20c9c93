#include "optim/rules/table.h"

#include <cmath>
#include <string>

#include "core/checks.h"
#include "pumice/error.h"

namespace pumice::optim {
namespace {

// What a value outside the range should have been, or null.
const char* expected_of(double value, Range range) {
  switch (range) {
    case Range::finite:
      return std::isfinite(value) ? nullptr : "finite";
    case Range::not_negative:
      return value >= 0 ? nullptr : "not negative";
    case Range::finite_not_negative:
      return value >= 0 && std::isfinite(value) ? nullptr : "finite and not negative";
    case Range::below_one:
      return value >= 0 && value < 1 ? nullptr : "in [0, 1)";
    case Range::any:
      break;
  }
  return nullptr;
}

const RuleRow& first_row_of(Rule formula) {
  for (const RuleRow& row : rule_table()) {
    if (row.defaults.rule == formula) return row;
  }
  throw ArgumentError("optimizer", "the formula", "one of the rule table",
                      std::to_string(static_cast<int>(formula)));
}

}  // namespace

const RuleRow& rule_named(std::string_view name) {
  for (const RuleRow& row : rule_table()) {
    if (row.name == name) return row;
  }
  throw ArgumentError("optimizer", "the rule", "one of the rule table", name);
}

const MomentKind& moment_named(const Options& options, std::string_view name) {
  for (const MomentKind& moment : first_row_of(options.rule).moments) {
    if (moment.name == name) return moment;
  }
  throw ArgumentError("optimizer", "the moment", "one of the rule's", name);
}

std::vector<MomentKind> active_moments(const Options& options) {
  std::vector<MomentKind> moments = first_row_of(options.rule).moments;
  std::erase_if(moments, [&](const MomentKind& moment) {
    return moment.is_kept != nullptr && !moment.is_kept(options);
  });
  return moments;
}

void check_options(std::string_view op, const Options& options) {
  const auto require = [op](bool holds, const char* name, const char* expected, double value) {
    if (!holds) throw ArgumentError(op, name, expected, number_text(value));
  };
  for (const OptionField& field : option_fields()) {
    if (field.range == Range::any) continue;
    const double value = options.*std::get<double Options::*>(field.member);
    const char* expected = expected_of(value, field.range);
    require(expected == nullptr, field.name_in_errors, expected, value);
  }
  if (options.rule == Rule::rmsprop) {
    require(options.alpha <= 1, "alpha", "in [0, 1]", options.alpha);
  }
  if (options.nesterov) {
    require(options.momentum > 0, "momentum", "positive with nesterov", options.momentum);
    require(options.dampening == 0 || options.always_dampens, "dampening", "0 with nesterov",
            options.dampening);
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
