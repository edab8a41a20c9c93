// A public update rule, in the engine's terms.
#pragma once

#include <string>
#include <vector>

#include "optim/rules/table.h"
#include "pumice/update_rules.h"

namespace pumice::optim {

struct MomentKind {
  const char* name;
  bool is_signed;
};

struct Recipe {
  std::string name;
  Options options;
  std::vector<MomentKind> moments;  // in the order of optim/rules.h
};

// Throws an ArgumentError if a field is out of range.
Recipe recipe_for(const UpdateRule& rule);

}  // namespace pumice::optim
