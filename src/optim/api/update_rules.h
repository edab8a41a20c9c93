// A public update rule, in the terms of the rule table.
#pragma once

#include "optim/rules/table.h"
#include "pumice/update_rules.h"

namespace pumice::optim {

const RuleRow& row_of(const UpdateRule& rule);

// Throws an ArgumentError if a field is out of range.
Options options_of(const UpdateRule& rule);

}  // namespace pumice::optim
