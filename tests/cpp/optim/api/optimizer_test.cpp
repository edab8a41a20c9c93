#include <gtest/gtest.h>

#include <limits>

#include "optim/api/model.h"
#include "optim/rules/reference.h"
#include "support/backends.h"
#include "support/errors.h"

namespace pumice::test {
namespace {

using optim::Options;
using optim::Rule;
using optim::Trust;

struct Case {
  UpdateRule rule;
  Options meaning;
};

// Every field differs from its default, and from the others.
std::vector<Case> cases() {
  const Options base{.lr = 0.02, .weight_decay = 0.3, .eps = 0.01, .beta1 = 0.8, .beta2 = 0.7};
  const auto with = [&](Rule rule, auto change) {
    Options options = base;
    options.rule = rule;
    change(options);
    return options;
  };
  const auto decouple = [](Options& o) { o.decoupled_weight_decay = true; };
  return {
      {Adam{0.02, 0.8, 0.7, 0.01, 0.3, true},
       with(Rule::adam, [](Options& o) { o.amsgrad = true; })},
      {AdamW{0.02, 0.8, 0.7, 0.01, 0.3, false}, with(Rule::adam, decouple)},
      {SGD{0.02, 0, 0, 0.3, false}, with(Rule::sgd, [](Options&) {})},
      {SGD{0.02, 0.6, 0.2, 0.3, false},
       with(Rule::sgd, [](Options& o) { o.momentum = 0.6, o.dampening = 0.2; })},
      {RMSprop{0.02, 0.5, 0.01, 0.3, 0.6, true},
       with(Rule::rmsprop, [](Options& o) { o.alpha = 0.5, o.momentum = 0.6, o.centered = true; })},
      {Adagrad{0.02, 0.4, 0.3, 0.01}, with(Rule::adagrad, [](Options& o) { o.lr_decay = 0.4; })},
      // With round betas, some blends of these gradients are exactly zero, and their sign is noise.
      {Lion{0.02, 0.8317, 0.7, 0.3},
       with(Rule::lion, [&](Options& o) { decouple(o), o.beta1 = 0.8317; })},
      {LAMB{0.02, 0.8, 0.7, 0.01, 0.3, false},
       with(Rule::adam,
            [&](Options& o) { decouple(o), o.trust = Trust::lamb, o.bias_correction = false; })},
      {LARS{0.02, 0.6, 0, 0.3, true, 0.9}, with(Rule::sgd,
                                                [](Options& o) {
                                                  o.trust = Trust::lars, o.trust_coefficient = 0.9,
                                                  o.momentum = 0.6, o.nesterov = true;
                                                })},
      {AdEMAMix{0.02, 0.8, 0.7, 0.95, 2, 6, 9, 0.01, 0.3}, with(Rule::ademamix,
                                                                [&](Options& o) {
                                                                  decouple(o),
                                                                      o.beta3 = 0.95, o.alpha = 2,
                                                                      o.t_alpha = 6, o.t_beta3 = 9;
                                                                })},
  };
}

double norm_of(const std::vector<Tensor>& tensors) {
  double sum = 0;
  for (const Tensor& tensor : tensors) {
    for (const double value : tensor.values()) sum += value * value;
  }
  return std::sqrt(sum);
}

// Each weight's distance from the float64 reference, over the distance that the reference moved.
std::vector<double> errors_after_steps(const Case& each, const OptimizerSettings& settings) {
  Model model({4100, 7});
  const Model start = model;
  Optimizer optimizer(each.rule, model.trainables(), settings);
  std::vector<std::vector<Element>> references(2);
  for (int w = 0; w < 2; ++w) {
    for (const float value : model.weights[w].values()) references[w].push_back({.weight = value});
  }
  for (int step = 1; step <= 4; ++step) {
    // Only the odd steps are clipped.
    model.draw_gradients(step, step % 2 == 1 ? 1 : 0.25);
    optimizer.step();
    const double factor =
        std::min(1.0, settings.max_grad_norm.value_or(1e9) / norm_of(model.gradients));
    for (int w = 0; w < 2; ++w) {
      Options options = each.meaning;
      if (w == 1) options.weight_decay = 0;
      if (step == 1) options.dampening = 0;
      for (int i = 0; Element& element : references[w]) {
        element.gradient = factor * model.gradients[w].at(i++);
      }
      reference_step(options, step, references[w]);
    }
  }
  std::vector<double> errors;
  for (int w = 0; w < 2; ++w) {
    double error = 0;
    double moved = 0;
    for (int i = 0; const Element& element : references[w]) {
      error += std::pow(model.weights[w].at(i) - element.weight, 2);
      moved += std::pow(start.weights[w].at(i++) - element.weight, 2);
    }
    errors.push_back(std::sqrt(error / moved));
  }
  return errors;
}

TEST(Optimizer, FollowsEachRuleWithAndWithoutClipping) {
  for_each_backend([](Backend) {
    for (const Case& each : cases()) {
      SCOPED_TRACE(each.rule.index());
      for (const std::optional<double> limit : {std::optional<double>{}, {30.0}}) {
        for (const double error :
             errors_after_steps(each, {.state_bits = 32, .max_grad_norm = limit})) {
          EXPECT_LT(error, 1e-4);
        }
      }
    }
  });
}

TEST(Optimizer, KeepsEightBitStateOnlyForLargeWeights) {
  for (const Case& each : cases()) {
    SCOPED_TRACE(each.rule.index());
    const std::vector<double> errors = errors_after_steps(each, {});
    // Lion's step is a sign, which a small error in the moment can flip.
    EXPECT_LT(errors[0], each.meaning.rule == Rule::lion ? 0.2 : 0.03);
    EXPECT_LT(errors[1], 1e-4);
  }
  Model model({4096, 4095});
  EXPECT_EQ(Optimizer(AdamW{}, model.trainables()).state_bytes(),
            (2 * (4096 + (16 * 4))) + (2 * 4095 * 4) + (2 * 8));
}

TEST(Optimizer, UnscalesBeforeItClips) {
  for_each_backend([](Backend) {
    Model model({2});
    const std::vector<float> before = model.values();
    Optimizer optimizer(SGD{.lr = 1}, model.trainables(), {.max_grad_norm = 1.0});
    EXPECT_EQ(optimizer.grad_norm(), std::nullopt);
    model.gradients[0].set(0, 3 * 1024);
    model.gradients[0].set(1, 4 * 1024);
    optimizer.step(1024);
    EXPECT_EQ(optimizer.grad_norm(), 5);
    EXPECT_NEAR(before[0] - model.values()[0], 0.6, 1e-6);
    EXPECT_NEAR(before[1] - model.values()[1], 0.8, 1e-6);
  });
}

TEST(Optimizer, SkipsAScaledStepThatOverflowed) {
  for_each_backend([](Backend) {
    Model model(std::vector<int>(40, 3));
    const std::vector<float> before = model.values();
    Optimizer optimizer(AdamW{}, model.trainables());
    model.gradients[37].set(1, std::numeric_limits<float>::infinity());
    optimizer.step(8);
    EXPECT_TRUE(optimizer.step_skipped());
    EXPECT_EQ(optimizer.steps_taken(), 0);
    EXPECT_EQ(model.values(), before);
    model.draw_gradients(1);
    optimizer.step(8);
    EXPECT_FALSE(optimizer.step_skipped());
    EXPECT_EQ(optimizer.steps_taken(), 1);
    EXPECT_NE(model.values(), before);
  });
}

TEST(Optimizer, UsesTheLatestRateAfterAMove) {
  Model model({1});
  Optimizer first(SGD{}, model.trainables());
  Optimizer optimizer = std::move(first);
  model.weights[0].set(0, 1);
  model.gradients[0].set(0, 1);
  optimizer.set_lr(0.25);
  optimizer.step();
  EXPECT_EQ(optimizer.lr(), 0.25);
  EXPECT_EQ(model.values()[0], 0.75);
}

TEST(Optimizer, NamesABadArgument) {
  Model model;
  const std::vector<Trainable> good = model.trainables();
  const auto refusal = [](const std::vector<Trainable>& trainables, OptimizerSettings settings = {},
                          UpdateRule rule = AdamW{}) {
    return error_from([&] { return Optimizer(rule, trainables, settings); });
  };
  EXPECT_EQ(refusal({}), "AdamW: expected the trainables to be at least one, got none");
  EXPECT_EQ(refusal(good, {.state_bits = 16}),
            "AdamW: expected state_bits to be 4 or 8 or 32, got 16");
  EXPECT_EQ(refusal(good, {.max_grad_norm = 0}),
            "AdamW: expected max_grad_norm to be positive, got 0");
  EXPECT_EQ(refusal(good, {}, Lion{.beta2 = 1}), "Lion: expected beta2 to be in [0, 1), got 1");
  EXPECT_EQ(refusal(good, {}, AdEMAMix{.beta1 = 0, .t_beta3 = 9}),
            "AdEMAMix: expected beta1 to be in (0, 1) with t_beta3, got 0");
  EXPECT_EQ(refusal(good, {}, SGD{.nesterov = true}),
            "SGD: expected momentum to be positive with nesterov, got 0");
  EXPECT_EQ(refusal({good[0], {good[2].weight, good[0].gradient}}),
            "AdamW: expected gradient 1 to be 7 elements, got 4100");
  const std::string overlap =
      "AdamW: expected each weight to be in memory of its own, got an overlap";
  EXPECT_EQ(refusal({good[0], good[2], good[0]}), overlap);
  EXPECT_EQ(refusal({{good[0].weight, good[0].weight}}), overlap);

  Optimizer optimizer(AdamW{}, good);
  EXPECT_EQ(error_from([&] { optimizer.step(0); }),
            "AdamW: expected loss_scale to be a positive float, got 0");
  EXPECT_EQ(error_from([&] { optimizer.set_lr(-1); }),
            "AdamW: expected lr to be finite and not negative, got -1");
}

}  // namespace
}  // namespace pumice::test
