#include <gtest/gtest.h>

#include <vector>

#include "support/backends.h"
#include "support/errors.h"
#include "trainee.h"

namespace pumice::optim {
namespace {

using test::buffer_of;
using test::Storage;
using test::Trainee;

constexpr Options lamb{.trust = Trust::lamb,
                       .lr = 0.25,
                       .weight_decay = 0.5,
                       .eps = 0.125,
                       .beta1 = 0.8,
                       .beta2 = 0.9,
                       .decoupled_weight_decay = true};
constexpr Options lars{.rule = Rule::sgd,
                       .trust = Trust::lars,
                       .lr = 2,
                       .weight_decay = 0.5,
                       .momentum = 0.9,
                       .trust_coefficient = 0.3};

Step step_of(const Options& options, std::vector<Trainee>& shards, const Controls& controls = {}) {
  Step step("test", options, controls, Device{});
  for (Trainee& shard : shards) step.add(shard.parameter());
  return step;
}

std::vector<double> measured(const Step& step, std::size_t shard_count) {
  std::vector<double> sums(2 * shard_count, -1);
  step.measure(buffer_of(sums, DType::float64), test::Workspace(step.workspace_bytes()).buffer(),
               nullptr);
  return sums;
}

std::vector<double> all_reduced(std::vector<double> sums) {
  double totals[2]{};
  for (std::size_t i = 0; i < sums.size(); ++i) totals[i % 2] += sums[i];
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] = totals[i % 2];
  return sums;
}

void check_shards(const Options& options, const std::vector<test::Shape>& shapes) {
  std::vector<Trainee> before;
  std::vector<test::Element> whole;
  for (const test::Shape& shape : shapes) {
    std::ranges::copy(before.emplace_back(options, shape).elements(), std::back_inserter(whole));
  }
  const double square = test::reference_step(options, 7, whole);

  test::for_each_backend([&](Backend) {
    std::vector<Trainee> shards = before;
    const Step step = step_of(options, shards);
    std::vector<double> sums = all_reduced(measured(step, shards.size()));
    EXPECT_NEAR(sums[1], square, 1e-5 * square);
    for (std::size_t s = 0; s < shards.size(); ++s) {
      shards[s].expect_same_bits(before[s]);
      EXPECT_EQ(shards[s].steps[0], 6);
    }

    step.run(test::Workspace(step.workspace_bytes()).buffer(), nullptr,
             buffer_of(sums, DType::float64));
    auto wanted = whole.begin();
    for (std::size_t s = 0; s < shards.size(); ++s) {
      const Trainee& shard = shards[s];
      EXPECT_EQ(shard.steps[0], 7);
      const std::vector<test::Element> exact(wanted, wanted + shard.shape.count);
      for (int i = 0; i < shard.shape.count; ++i, ++wanted) {
        // The slack is trainee.h's: the ratio comes from float32 sums.
        const double move = std::abs(wanted->weight - before[s].weight.at(i));
        ASSERT_NEAR(shard.weight.at(i), wanted->weight, 1e-5 + (5e-5 * move));
      }
      shard.expect_moments(exact);
    }
  });
}

TEST(ShardedStep, UnevenAndEmptyShardsMoveAsTheWholeTensor) {
  check_shards(lamb, {{.count = 0}, {.count = cuda_chunk_size + 1}, {.count = 5}, {.count = 0}});
  check_shards(lars, {{.count = 777}, {.count = 0}, {.count = 261}});
}

TEST(ShardedStep, ScalesThatSpanSeveralTilesAreStillFound) {
  check_shards(lamb, {{.storage = Storage::dynamic, .block_size = 0}, {.count = 5}});
}

TEST(ShardedStep, ARankWithoutElementsAndASkippedStepMeasureZero) {
  std::vector<float> skip{1};
  test::for_each_backend([&](Backend) {
    std::vector<Trainee> empty{Trainee(lamb, {.count = 0})};
    std::vector<Trainee> full{Trainee(lamb, {})};
    const Controls skipping{.skip = buffer_of(skip, DType::float32)};
    EXPECT_EQ(measured(step_of(lamb, empty), 1), std::vector<double>(2, 0));
    EXPECT_EQ(measured(step_of(lamb, full, skipping), 1), std::vector<double>(2, 0));
  });
}

TEST(ShardedStep, RefusesSumsThatDoNotFit) {
  std::vector<Trainee> shards{Trainee(lamb, {})};
  const std::string size = test::error_from([&] { return measured(step_of(lamb, shards), 2); });
  EXPECT_NE(size.find("trust sums to be 2 elements"), std::string::npos) << size;
  const std::string rule = test::error_from([&] { return measured(step_of({}, shards), 1); });
  EXPECT_NE(rule.find("with a trust ratio"), std::string::npos) << rule;
}

}  // namespace
}  // namespace pumice::optim
