#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <span>

#include "optim/api/checksum.h"
#include "optim/api/files.h"
#include "optim/api/model.h"
#include "optim/api/resealed.h"
#include "support/backends.h"
#include "support/errors.h"

namespace pumice::test {
namespace {

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr float not_a_number = std::numeric_limits<float>::quiet_NaN();

// `file` with `value` written at `offset`, under a checksum that matches.
template <class T>
std::string with_value(std::string file, std::size_t offset, T value) {
  file.replace(offset, sizeof value, reinterpret_cast<const char*>(&value), sizeof value);
  return resealed(file);
}

TEST(Checkpoint, ChecksumIsZlibs) {
  EXPECT_EQ(optim::crc32("123456789"), 0xCBF43926);
  EXPECT_EQ(optim::crc32("6789", optim::crc32("12345")), 0xCBF43926);
}

TEST(Checkpoint, ResumesBitForBit) {
  const Folder folder;
  for_each_backend([&](Backend) {
    for (const DType dtype : floating_dtypes) {
      for (const int bits : {4, 8, 32}) {
        Model model({4100, 0, 7}, dtype);
        Model fresh = model;
        const OptimizerSettings settings{.state_bits = bits, .max_grad_norm = 30.0};
        Optimizer optimizer(AdEMAMix{.lr = 0.1}, model.trainables(), settings);
        model.train(optimizer, 2);
        optimizer.save(folder.file);
        model.train(optimizer, 2);

        Optimizer resumed(AdEMAMix{.lr = 0.1}, fresh.trainables(), settings);
        resumed.load(folder.file);
        EXPECT_EQ(resumed.steps_taken(), 2);
        fresh.train(resumed, 2);
        EXPECT_EQ(fresh.values(), model.values());
      }
    }
  });
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path), {}), 1);
}

// Each fixture was written by `save`, after three steps of this model and rule. Never write them
// again. Returns the error of two more steps, as a share of their length.
double error_after_resuming(std::span<const unsigned char> stored) {
  const Folder folder;
  write_file(folder.file, {reinterpret_cast<const char*>(stored.data()), stored.size()});
  Model model({4096, 7}, DType::bfloat16);
  Model loaded = model;
  Optimizer optimizer(AdamW{.lr = 0.1}, model.trainables(), {.state_bits = 32});
  Optimizer resumed(AdamW{.lr = 0.1}, loaded.trainables());
  resumed.load(folder.file);
  EXPECT_EQ(resumed.steps_taken(), 3);
  model.train(optimizer, 3);
  const std::vector<float> start = model.values();
  model.train(optimizer, 2);
  loaded.train(resumed, 2);
  const std::vector<float> expected = model.values();
  const std::vector<float> actual = loaded.values();
  double error = 0;
  double length = 0;
  for (std::size_t i = 0; i < start.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    length += std::pow(expected[i] - start[i], 2);
  }
  return std::sqrt(error / length);
}

TEST(Checkpoint, ReadsEveryFormat) {
  constexpr unsigned char first[] = {
#include <format_1.inc>
  };
  constexpr unsigned char second[] = {
#include <format_2.inc>
  };
  for_each_backend([&](Backend) {
    EXPECT_LT(error_after_resuming(first), 0.1);
    EXPECT_LT(error_after_resuming(second), 0.1);
  });
}

TEST(Checkpoint, KeepsTheStateThatNonFiniteGradientsLeave) {
  const Folder folder;
  Model model;
  Optimizer optimizer(AdamW{}, model.trainables());
  for (const float divisor : {infinity, not_a_number, -not_a_number}) {
    optimizer.save(folder.file);
    const std::string fresh = contents_of(folder.file);
    const std::string stored = with_value(fresh, fresh.size() - 8, divisor);
    write_file(folder.file, stored);
    optimizer.load(folder.file);
    optimizer.save(folder.file);
    EXPECT_TRUE(contents_of(folder.file) == stored) << divisor;
  }
}

class Refusal : public testing::Test {
 protected:
  Refusal() {
    model.train(optimizer, 1);
    optimizer.save(folder.file);
    good = contents_of(folder.file);
    model.train(optimizer, 1);
    optimizer.save(folder.file);
    state_ = contents_of(folder.file);
  }

  void TearDown() override {
    optimizer.save(folder.file);
    EXPECT_TRUE(contents_of(folder.file) == state_) << "a refused file changed the state";
  }

  // What follows the file's name in the error.
  std::string objection_to(std::string_view contents) {
    write_file(folder.file, contents);
    const std::string error = error_from<CheckpointError>([&] { optimizer.load(folder.file); });
    const std::string start = "pumice: " + folder.file.string() + " ";
    return error.starts_with(start) ? error.substr(start.size()) : "";
  }

  std::string file_of(const UpdateRule& rule, Model other, int bits = 8) {
    Optimizer(rule, other.trainables(), {.state_bits = bits}).save(folder.file);
    return contents_of(folder.file);
  }

  Folder folder;
  Model model;
  Optimizer optimizer{AdamW{}, model.trainables()};
  std::string good;

 private:
  std::string state_;
};

TEST_F(Refusal, OfATruncatedOrAlteredFile) {
  for (std::size_t at = 0; at < good.size(); at += at < 200 || at + 600 > good.size() ? 7 : 499) {
    EXPECT_EQ(objection_to(good.substr(0, at)), "is cut short: " + std::to_string(at) + " of " +
                                                    std::to_string(good.size()) + " bytes");
    std::string altered = good;
    altered[at] ^= 4;
    EXPECT_NE(objection_to(altered), "") << at;
  }
  EXPECT_EQ(objection_to(good + "x"),
            "is longer than its " + std::to_string(good.size()) + " bytes");
}

TEST_F(Refusal, OfAnotherOptimizersFile) {
  EXPECT_EQ(objection_to("PK\3\4"), "is not a checkpoint of a pumice::Optimizer");
  EXPECT_EQ(objection_to("pumice optimizer\nformat 3\n"),
            "has 'format 3' where this release reads up to 'format 2'");
  EXPECT_EQ(objection_to(file_of(Lion{}, Model())),
            "has 'Lion exp_avg' where this optimizer has 'AdamW exp_avg exp_avg_sq'");
  EXPECT_EQ(objection_to(file_of(AdamW{}, Model({4100, 7, 0}))),
            "has '7 float32 with 32-bit state' where this optimizer has "
            "'0 float32 with 32-bit state'");
  EXPECT_EQ(objection_to(file_of(AdamW{}, Model(), 32)),
            "has '4100 float32 with 32-bit state' where this optimizer has "
            "'4100 float32 with 8-bit state'");
}

TEST_F(Refusal, OfAnImpossibleStepCountUnderAGoodChecksum) {
  const std::size_t steps = good.find("7 float32 with 32-bit state\n") + 28;
  EXPECT_EQ(objection_to(with_value(good, steps, std::int64_t{-1})), "has a step count of -1");
}

TEST_F(Refusal, OfImpossibleStateUnderAGoodChecksum) {
  const std::size_t last_divisor = good.size() - 8;
  EXPECT_EQ(objection_to(with_value(good, last_divisor, -1.0F)),
            "has a negative divisor in the state of weight 2");
  // The last weight has seven values and two moments.
  const std::size_t last_scale = last_divisor - (sizeof(float) * 7 * 3);
  for (const float scale : {-1e-30F, -0.0F, infinity, not_a_number}) {
    EXPECT_EQ(objection_to(with_value(good, last_scale, scale)),
              "has a negative or non-finite scale in the state of weight 0");
  }
  std::string flipped = good;
  flipped[last_scale + 2] ^= 4;
  EXPECT_EQ(objection_to(resealed(flipped)),
            "has a scale with a flipped bit in the state of weight 0");
}

TEST_F(Refusal, ByTheSystemNamesTheFileAndLeavesNoDraft) {
  const std::filesystem::path missing = folder.path / "no" / "file";
  EXPECT_EQ(error_from<std::system_error>([&] { optimizer.load(missing); }),
            "pumice: cannot read " + missing.string() + ": No such file or directory");
  EXPECT_EQ(error_from<std::system_error>([&] { optimizer.save(missing); }),
            "pumice: cannot write " + missing.string() + ": No such file or directory");
  const std::filesystem::path taken = folder.path / "folder";
  std::filesystem::create_directory(taken);
  EXPECT_THROW(optimizer.save(taken), std::system_error);
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path), {}), 2);
}

TEST(Replacement, RemovesTheDraftsOfDeadWritersOnly) {
  const Folder folder;
  const std::filesystem::path file = folder.path / "state";
  for (const char* name : {"state.partial0", "state.partial7", "state.partial-notes"}) {
    write_file(folder.path / name, "left behind");
  }
  optim::Replacement live(file);
  live.append("first");
  optim::Replacement(file).commit();
  live.commit();
  EXPECT_EQ(optim::read_at_most(file, 100), "first");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path), {}), 2);
}

}  // namespace
}  // namespace pumice::test
