// A parameter in mid-training, with all of its memory, which checks a step against the reference.
#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "formats/levels.h"
#include "optim/engine/step.h"
#include "optim/rules/reference.h"
#include "optim/tensors.h"
#include "support/floats.h"

namespace pumice::test {

// `dynamic_one_table` keeps divisors in the signed table.
enum class Storage : std::uint8_t { float32, tapered, dynamic, dynamic_one_table };

struct Shape {
  int count = 777;
  Storage storage = Storage::tapered;
  DType weight_dtype = DType::float32;
  DType gradient_dtype = DType::float32;
  Layout weight_layout = Layout::contiguous;
  Layout gradient_layout = Layout::contiguous;
  int block_size = 256;
};

class StoredMoment {
 public:
  StoredMoment(const Shape& shape, bool is_divisor, Draws& draws)
      : codec_(codec_for(shape.storage, is_divisor)),
        levels_(codec_),
        block_size_(shape.block_size) {
    if (!coded()) {
      floats_.resize(shape.count);
      for (float& x : floats_) x = is_divisor ? std::abs(draws.value()) : draws.value();
      return;
    }
    codes_.resize(shape.count);
    const int lowest = is_divisor ? levels_.zero_code() : levels_.first_code;
    for (auto& code : codes_) code = draws.between(lowest, levels_.last_code());
    floats_.resize(block_size_ == 0 ? 1 : (shape.count + block_size_ - 1) / block_size_);
    for (float& scale : floats_) scale = (draws.value() + 2.5F) / levels_.values.back();
  }

  [[nodiscard]] bool coded() const { return codec_ != optim::Codec::float32; }

  [[nodiscard]] optim::Moment moment() {
    if (!coded()) return {.values = buffer_of(floats_, DType::float32)};
    return {.codec = codec_,
            .values = buffer_of(codes_, levels_.first_code < 0 ? DType::int8 : DType::uint8),
            .scales = buffer_of(floats_, DType::float32),
            .table = buffer_of(levels_.values, DType::float32),
            .block_size = block_size_};
  }

  [[nodiscard]] double at(int i) const {
    return coded() ? levels_.of(code(i)) * floats_[block_of(i)] : floats_[i];
  }

  // Each code is next to its exact value, under a scale that just covers the block.
  void expect_holds(const std::vector<Element>& exact, int m) const {
    std::vector<double> largest(floats_.size());
    for (int i = 0; i < std::ssize(exact); ++i) {
      const double wanted = exact[i].moments.at(m);
      const double slack = 5e-6 * (1 + std::abs(wanted));
      if (!coded()) {
        ASSERT_TRUE(!std::isfinite(exact[i].gradient) || std::abs(floats_[i] - wanted) <= slack)
            << "moment " << m << " of element " << i << " is " << floats_[i] << ", not " << wanted;
        continue;
      }
      const double scale = floats_[block_of(i)];
      ASSERT_TRUE(wanted == 0 ? at(i) == 0
                              : levels_.is_neighbour(code(i), wanted / scale, slack / scale))
          << "moment " << m << " of element " << i << " is " << at(i) << ", not " << wanted;
      largest[block_of(i)] = std::max(largest[block_of(i)], std::abs(wanted));
    }
    for (std::size_t block = 0; coded() && block < largest.size(); ++block) {
      ASSERT_NEAR(floats_[block] * levels_.values.back(), largest[block],
                  1e-5 * (0.1 + largest[block]));
    }
  }

  void expect_same_bits(const StoredMoment& other) const {
    EXPECT_TRUE(same_floats(floats_, other.floats_));
    EXPECT_TRUE(codes_ == other.codes_);
  }

 private:
  static optim::Codec codec_for(Storage storage, bool is_divisor) {
    using enum optim::Codec;
    if (storage == Storage::float32) return float32;
    if (storage == Storage::tapered) return is_divisor ? tapered_unsigned : tapered_signed;
    if (!is_divisor) return dynamic_signed;
    return storage == Storage::dynamic ? dynamic_unsigned : dynamic_positive;
  }
  [[nodiscard]] int code(int i) const {
    return levels_.first_code < 0 ? static_cast<std::int8_t>(codes_[i]) : codes_[i];
  }
  [[nodiscard]] int block_of(int i) const { return block_size_ == 0 ? 0 : i / block_size_; }

  optim::Codec codec_;
  Levels levels_;
  int block_size_;
  std::vector<std::uint8_t> codes_;
  std::vector<float> floats_;  // the values, or else the codes' scales
};

struct Trainee {
  Shape shape;
  Tensor weight;
  Tensor gradient;
  std::vector<StoredMoment> moments;
  std::vector<std::int64_t> steps{6};
  std::vector<float> clip_factor{0.75F};
  std::vector<float> squared_update_norm{-1};

  Trainee(const optim::Options& options, const Shape& wanted)
      : shape(wanted),
        weight(shape.count, shape.weight_dtype, shape.weight_layout, 1),
        gradient(shape.count, shape.gradient_dtype, shape.gradient_layout, 2) {
    Draws draws(3);
    for (const bool is_divisor : divisors_of(options))
      moments.emplace_back(shape, is_divisor, draws);
  }

  [[nodiscard]] optim::Parameter parameter() {
    optim::Parameter result{.weight = weight.view(),
                            .gradient = gradient.view(),
                            .step_counter = buffer_of(steps, DType::int64),
                            .clip_factor = buffer_of(clip_factor, DType::float32),
                            .squared_update_norm = buffer_of(squared_update_norm, DType::float32)};
    for (StoredMoment& each : moments) result.moments.at(result.moment_count++) = each.moment();
    return result;
  }

  [[nodiscard]] std::vector<Element> elements() const {
    std::vector<Element> all(shape.count);
    for (int i = 0; i < shape.count; ++i) {
      all[i] = {.weight = weight.at(i), .gradient = double{gradient.at(i)} * clip_factor[0]};
      for (std::size_t m = 0; m < moments.size(); ++m) all[i].moments.at(m) = moments[m].at(i);
    }
    return all;
  }

  void expect_one_step_after(const Trainee& before, const optim::Options& options) const {
    EXPECT_EQ(steps[0], before.steps[0] + 1);
    EXPECT_TRUE(same_floats(gradient.values(), before.gradient.values()));
    EXPECT_TRUE(weight.gaps_untouched());
    std::vector<Element> exact = before.elements();
    const double square = reference_step(options, static_cast<double>(steps[0]), exact);
    if (options.trust != optim::Trust::none) {
      EXPECT_NEAR(squared_update_norm[0], square, 1e-4 * square);
    }
    // LARS's ratio, from float32 sums, scales a term of size 1 that the momentum may cancel.
    const double floor = options.trust == optim::Trust::lars ? 1e-5 : 1e-6;
    for (int i = 0; i < shape.count; ++i) {
      const double wanted = exact[i].weight;
      if (!std::isfinite(exact[i].gradient)) {
        // Codes cannot hold its moments, so they start afresh.
        if (shape.storage != Storage::float32) exact[i].moments = {};
        continue;
      }
      const double slack = floor + (5e-5 * std::abs(wanted - before.weight.at(i)));
      ASSERT_NEAR(weight.at(i), wanted, slack + spacing(wanted, shape.weight_dtype)) << "at " << i;
    }
    for (int m = 0; m < std::ssize(moments); ++m) moments[m].expect_holds(exact, m);
  }

  void expect_same_bits(const Trainee& other) const {
    EXPECT_TRUE(same_floats(weight.values(), other.weight.values()));
    for (std::size_t m = 0; m < moments.size(); ++m) moments[m].expect_same_bits(other.moments[m]);
  }
};

}  // namespace pumice::test
