#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "scaled_trainee.h"
#include "stepping.h"
#include "support/backends.h"
#include "support/errors.h"

namespace pumice::optim {
namespace {

using test::e4m3;
using test::e5m2;
using test::Formats;
using test::half;
using test::ScaledTrainee;
using test::SmallFloat;

constexpr const SmallFloat* plain = nullptr;
constexpr const SmallFloat* every_format[] = {&e4m3, &e5m2, &half, plain};

constexpr Options adamw{.lr = 0.25,
                        .weight_decay = 0.5,
                        .eps = 0.125,
                        .beta1 = 0.8,
                        .beta2 = 0.9,
                        .decoupled_weight_decay = true};

// The moment becomes the gradient, and the weight stays.
constexpr Options keep_gradient{.rule = Rule::sgd, .keeps_momentum = true};

TEST(ScaledStep, EveryCombinationOfFormats) {
  std::vector<ScaledTrainee> trainees;
  for (const SmallFloat* weight : {&half, plain}) {
    for (const SmallFloat* gradient : every_format) {
      for (const SmallFloat* mean : every_format) {
        for (const SmallFloat* square : every_format) {
          trainees.emplace_back(adamw, Formats{261, weight, gradient, {mean, square}});
        }
      }
    }
  }
  check(adamw, trainees);
}

TEST(ScaledStep, ReadsEveryFp8CodeExactly) {
  for (const SmallFloat* format : {&e4m3, &e5m2}) {
    ScaledTrainee before(keep_gradient, {.count = 256, .gradient = format, .moments = {plain}});
    for (int code = 0; code < 256; ++code) before.gradient.set_code(code, code);
    test::for_each_backend([&](Backend) {
      const test::ScaledValues read = stepped<ScaledTrainee>(keep_gradient, {before})[0].moments[0];
      for (int code = 0; code < 256; ++code) {
        const double exact = before.gradient.at(code);
        ASSERT_TRUE(std::isnan(exact) ? !std::isfinite(read.at(code)) : read.at(code) == exact)
            << code;
      }
    });
  }
}

TEST(ScaledStep, RulesWithAnyNumberOfMomentsAndWithATrustRatio) {
  const Options rules[] = {
      {.rule = Rule::sgd, .lr = 0.25},
      keep_gradient,
      {.lr = 0.25, .eps = 0.125, .beta1 = 0.8, .beta2 = 0.9, .amsgrad = true, .maximize = true},
      {.trust = Trust::lamb, .lr = 0.25, .eps = 0.125, .beta1 = 0.8, .beta2 = 0.9}};
  for (const Options& options : rules) check<ScaledTrainee>(options, {ScaledTrainee(options, {})});
}

TEST(ScaledStep, TailsStridesAndSeveralChunks) {
  std::vector<ScaledTrainee> trainees;
  for (const int count :
       {0, 1, 7, 8, 17, 255, 256, 257, 0, cuda_chunk_size + 1, cpu_chunk_size + 5}) {
    trainees.emplace_back(adamw, Formats{.count = count});
  }
  trainees.emplace_back(adamw, Formats{.transposed = true});
  check(adamw, trainees);
}

TEST(ScaledStep, TheWeightsScaleFollowsThemUpAndDown) {
  const Options sgd{.rule = Rule::sgd, .lr = 0x1p-6};
  std::vector<ScaledTrainee> before;
  for (const int count : {cpu_chunk_size + 257, 777}) {
    // One element of the last tile but one outgrows all the others.
    ScaledTrainee& trainee = before.emplace_back(
        sgd, Formats{.count = count, .gradient = plain, .transposed = count == 777});
    trainee.gradient.set_code(count - 10, std::bit_cast<int>(1e5F));
  }
  const std::vector<ScaledTrainee> grown = check(sgd, before);
  for (int i = 0; i < 2; ++i)
    EXPECT_GT(grown[i].weight.scales[0], 256 * before[i].weight.scales[0]);

  const Options decay{.rule = Rule::sgd,
                      .lr = 0x1p-30,
                      .weight_decay = 0x1p30 - 0x1p23,
                      .decoupled_weight_decay = true};
  const ScaledTrainee large(decay, {});
  EXPECT_LE(check<ScaledTrainee>(decay, {large})[0].weight.scales[0], large.weight.scales[0] / 64);
}

TEST(ScaledStep, WeightsOfZeroTakeATinyStepInFullPrecision) {
  const Options sgd{.rule = Rule::sgd, .lr = 1e-12};
  ScaledTrainee zeros(sgd, {});
  std::ranges::fill(zeros.weight.bytes, 0);
  zeros.weight.scales = {1};
  zeros.measure_weight();
  EXPECT_GT(check<ScaledTrainee>(sgd, {zeros})[0].amax[0], 1e-13);
  EXPECT_EQ(check<ScaledTrainee>({.rule = Rule::sgd}, {zeros})[0].weight.scales[0], 1);
}

TEST(ScaledStep, ScalesThatAreReadNeedNotBePowersOfTwo) {
  ScaledTrainee trainee(adamw, {});
  trainee.weight.scales[0] *= -0.7F;
  trainee.gradient.scales[0] *= 0.3F;
  trainee.measure_weight();
  check<ScaledTrainee>(adamw, {trainee});
}

TEST(ScaledStep, ANonFiniteGradientHarmsOnlyItsOwnElement) {
  std::vector<ScaledTrainee> before;
  for (const SmallFloat* gradient : {&e4m3, &e5m2}) {
    before.emplace_back(adamw, Formats{.gradient = gradient}).gradient.set_code(300, 0x7F);
  }
  for (const ScaledTrainee& after : check(adamw, before))
    EXPECT_TRUE(std::isnan(after.weight.at(300)));
}

TEST(ScaledStep, ASkippedStepWritesNothing) {
  std::vector<float> skip{1};
  const ScaledTrainee before(adamw, {});
  test::for_each_backend([&](Backend) {
    stepped<ScaledTrainee>(adamw, {before}, {.skip = test::buffer_of(skip, DType::float32)})[0]
        .expect_same_bits(before);
  });
}

TEST(ScaledStep, MomentsAreRoundedWithoutBias) {
  for (const SmallFloat* format : {&e4m3, &e5m2, &half}) {
    // A normal and a subnormal code, each a quarter of the way to the next.
    for (const int code : {(9 << format->mantissa_bits) + 1, 1}) {
      ScaledTrainee before(keep_gradient, {.count = 2048, .gradient = plain, .moments = {format}});
      const double low = format->value(code);
      const double value = std::lerp(low, format->value(code + 1), 0.25);
      for (int i = 0; i < 2048; ++i) {
        const double gradient = i % 256 == 0 ? format->largest : -value;
        before.gradient.set_code(i, std::bit_cast<int>(static_cast<float>(gradient)));
      }
      const test::ScaledValues after = check<ScaledTrainee>(keep_gradient, {before})[0].moments[0];
      int kept_low = 0;
      for (int i = 0; i < 2048; ++i) kept_low += after.at(i) == -low ? 1 : 0;
      EXPECT_NEAR(kept_low, 1530, 80);
    }
  }
}

TEST(ScaledStep, SumsTheSquaresOfScaledGradients) {
  test::Draws draws(1);
  std::vector<test::ScaledValues> tensors;
  for (const SmallFloat* format : every_format) tensors.emplace_back(format, 777, 0, false, draws);
  tensors.emplace_back(&e4m3, 777, 0, false, draws).set_code(5, 0xFF);
  test::for_each_backend([&](Backend) {
    for (const bool transposed : {false, true}) {
      Gradients gradients("test", Device{}, false);
      for (auto& each : tensors) gradients.add(each.view(transposed), each.scaling());
      std::vector<double> sums(tensors.size());
      gradients.sum_squares(test::buffer_of(sums, DType::float64),
                            test::Workspace(gradients.workspace_bytes()).buffer(), nullptr);
      for (int t = 0; t < 4; ++t) {
        double exact = 0;
        for (int i = 0; i < 777; ++i) exact += tensors[t].at(i) * tensors[t].at(i);
        EXPECT_NEAR(sums[t], exact, 1e-6 * exact);
      }
      EXPECT_FALSE(std::isfinite(sums[4]));
    }
  });
  EXPECT_THROW(Gradients("test", Device{}, true).add(tensors[0].view(false), tensors[0].scaling()),
               ArgumentError);
}

TEST(ScaledStep, RefusesAFaultyParameterByName) {
  using Damage = void (*)(Parameter&);
  const std::pair<const char*, Damage> cases[] = {
      {"scaled parameter to be float16", [](Parameter& p) { p.weight.dtype = DType::bfloat16; }},
      {"parameter's amax", [](Parameter& p) { p.weight_amax = {}; }},
      {"parameter's scale", [](Parameter& p) { p.weight_scale.count = 3; }},
      {"stored as uint8", [](Parameter& p) { p.gradient.dtype = DType::float16; }},
      {"gradient's scale", [](Parameter& p) { p.gradient_scaling.scale = {}; }},
      {"state to be float16", [](Parameter& p) { p.moments[1].values.dtype = DType::uint8; }},
      {"block size", [](Parameter& p) { p.moments[0].block_size = 0; }}};
  ScaledTrainee trainee(adamw, {});
  for (const auto& [cause, damage] : cases) {
    Parameter parameter = trainee.parameter();
    damage(parameter);
    const std::string message =
        test::error_from([&] { Step("Mine", adamw, {}, Device{}).add(parameter); });
    EXPECT_NE(message.find(cause), std::string::npos) << message;
  }
}

}  // namespace
}  // namespace pumice::optim
