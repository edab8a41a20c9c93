// Steps copies of trainees of either kind, and checks the results.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "optim/engine/step.h"
#include "optim/tensors.h"
#include "support/backends.h"

namespace pumice::optim {

template <class Subject>
std::vector<Subject> stepped(const Options& options, std::vector<Subject> trainees,
                             const Controls& controls = {}) {
  Step step("test", options, controls, Device{});
  for (Subject& trainee : trainees) step.add(trainee.parameter());
  step.run(test::Workspace(step.workspace_bytes()).buffer(), nullptr);
  return trainees;
}

// One step of all together follows the reference, and has the scalar back end's bits.
template <class Subject>
std::vector<Subject> check(const Options& options, const std::vector<Subject>& before) {
  std::vector<Subject> scalar = [&] {
    const test::ScopedBackend chosen(Backend::scalar);
    return stepped(options, before);
  }();
  test::for_each_backend([&](Backend backend) {
    const std::vector<Subject> after = stepped(options, before);
    for (std::size_t i = 0; i < before.size(); ++i) {
      SCOPED_TRACE("tensor " + std::to_string(i));
      if (options.trust == Trust::none) after[i].expect_same_bits(scalar[i]);
      if (options.trust != Trust::none || backend == test::tested_backends().front()) {
        after[i].expect_one_step_after(before[i], options);
      }
    }
  });
  return scalar;
}

}  // namespace pumice::optim
