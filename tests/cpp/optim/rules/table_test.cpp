#include "optim/rules/table.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <variant>

#include "optim/api/update_rules.h"
#include "optim/engine/step_job.h"
#include "support/errors.h"

namespace pumice::optim {
namespace {

const OptionField* field_named(std::string_view name) {
  const auto& fields = option_fields();
  const auto found = std::ranges::find(fields, name, &OptionField::name);
  return found == fields.end() ? nullptr : &*found;
}

// The row's defaults, with each subset of its settings switched on.
std::vector<Options> variations_of(const RuleRow& row) {
  std::vector<Options> all{row.defaults};
  for (const std::string_view name : row.settings) {
    for (std::size_t i = 0, count = all.size(); i < count; ++i) {
      Options options = all[i];
      std::visit([&](auto member) { options.*member = 1; }, field_named(name)->member);
      all.push_back(options);
    }
  }
  return all;
}

TEST(RuleTable, RowsNameRealOptionsAndHaveValidDefaults) {
  for (const RuleRow& row : rule_table()) {
    SCOPED_TRACE(row.name);
    EXPECT_EQ(&rule_named(row.name), &row);
    EXPECT_NO_THROW(check_options(row.name, row.defaults));
    for (const std::string_view name : row.settings) EXPECT_NE(field_named(name), nullptr) << name;
  }
  EXPECT_NE(test::error_from([] { rule_named("Eve"); }).find("Eve"), std::string::npos);
}

TEST(RuleTable, MomentsAreThoseThatTheFormulaTakes) {
  for (const RuleRow& row : rule_table()) {
    SCOPED_TRACE(row.name);
    for (const Options& options : variations_of(row)) {
      const std::vector<MomentKind> moments = active_moments(options);
      ASSERT_EQ(std::ssize(moments), scalar::moment_count(options));
      for (const MomentKind& moment : moments) {
        const std::string_view name = moment.name;
        ASSERT_EQ(std::ranges::count(row.moments, name, &MomentKind::name), 1) << name;
      }
    }
  }
  EXPECT_EQ(active_moments({.rule = Rule::sgd, .keeps_momentum = true}).size(), 1);
}

TEST(RuleTable, ThePublicRulesHaveItsDefaults) {
  const auto rules = []<class... Each>(const std::variant<Each...>&) {
    return std::vector<UpdateRule>{Each{}...};
  }(UpdateRule{});
  for (const UpdateRule& rule : rules) {
    const RuleRow& row = row_of(rule);
    const Options options = options_of(rule);
    for (const OptionField& field : option_fields()) {
      const auto agrees = [&](auto member) { return options.*member == row.defaults.*member; };
      EXPECT_TRUE(std::visit(agrees, field.member)) << row.name << " " << field.name;
    }
  }
}

}  // namespace
}  // namespace pumice::optim
