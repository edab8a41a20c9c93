// A parameter in mid-training, with all of its memory, which checks a step against the reference.
#pragma once

#include <gtest/gtest.h>

#include <vector>

#include "optim/engine/step.h"
#include "optim/rules/reference.h"
#include "optim/tensors.h"
#include "stored_moment.h"
#include "support/floats.h"

namespace pumice::test {

// `dynamic_one_table` keeps divisors in the signed table.
enum class Storage : std::uint8_t { float32, bits8, bits4, dynamic, dynamic_one_table };

struct Shape {
  int count = 777;
  Storage storage = Storage::bits8;
  DType weight_dtype = DType::float32;
  DType gradient_dtype = DType::float32;
  Layout weight_layout = Layout::contiguous;
  Layout gradient_layout = Layout::contiguous;
  int block_size = 256;
};

inline optim::Codec codec_for(Storage storage, const optim::Options& options,
                              const optim::MomentKind& kind) {
  using enum optim::Codec;
  if (storage == Storage::dynamic) return kind.is_signed ? dynamic_signed : dynamic_unsigned;
  if (storage == Storage::dynamic_one_table)
    return kind.is_signed ? dynamic_signed : dynamic_positive;
  const int coded_bits = storage == Storage::bits8 ? 8 : 4;
  const int bits = storage == Storage::float32 ? 32 : coded_bits;
  const auto& format = optim::format_for("test", options, kind.name, bits, optim::smallest_coded);
  return format.coding(kind.is_signed).codec;
}

struct Trainee {
  Shape shape;
  Tensor weight;
  Tensor gradient;
  std::vector<StoredMoment> moments;
  std::size_t divisor = 0;
  std::vector<std::int64_t> steps{6};
  std::vector<float> clip_factor{0.75F};
  std::vector<float> squared_update_norm{-1};

  Trainee(const optim::Options& options, const Shape& wanted)
      : shape(wanted),
        weight(shape.count, shape.weight_dtype, shape.weight_layout, 1),
        gradient(shape.count, shape.gradient_dtype, shape.gradient_layout, 2) {
    Draws draws(3);
    for (const optim::MomentKind& kind : optim::active_moments(options)) {
      if (!kind.is_signed && divisor == 0) divisor = moments.size();
      moments.emplace_back(codec_for(shape.storage, options, kind), !kind.is_signed, shape.count,
                           shape.block_size, draws);
    }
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

  [[nodiscard]] bool is_relative() const { return !moments.empty() && moments[0].is_relative(); }

  [[nodiscard]] std::vector<Element> elements() const {
    std::vector<Element> all(shape.count);
    for (int i = 0; i < shape.count; ++i) {
      all[i] = {.weight = weight.at(i), .gradient = double{gradient.at(i)} * clip_factor[0]};
      for (std::size_t m = 0; m < moments.size(); ++m) all[i].moments.at(m) = moments[m].at(i);
      if (is_relative()) all[i].moments[0] *= std::sqrt(all[i].moments.at(divisor));
    }
    return all;
  }

  void expect_one_step_after(const Trainee& before, const optim::Options& options) const {
    EXPECT_EQ(steps[0], before.steps[0] + 1);
    EXPECT_TRUE(same_floats(gradient.values(), before.gradient.values()));
    EXPECT_TRUE(weight.gaps_untouched());
    std::vector<Element> exact = before.elements();
    const double update_square = reference_step(options, static_cast<double>(steps[0]), exact);
    if (options.trust != optim::Trust::none) {
      EXPECT_NEAR(squared_update_norm[0], update_square, 1e-4 * update_square);
    }
    // LARS's ratio, from float32 sums, scales a term of size 1 that the momentum may cancel.
    const double floor = options.trust == optim::Trust::lars ? 1e-5 : 1e-6;
    for (int i = 0; i < shape.count; ++i) {
      const double wanted = exact[i].weight;
      if (!std::isfinite(exact[i].gradient)) {
        // Codes cannot hold its moments, so they start afresh.
        exact[i].moments.fill(shape.storage == Storage::float32 ? NAN : 0);
        continue;
      }
      const double slack = floor + (5e-5 * std::abs(wanted - before.weight.at(i)));
      ASSERT_NEAR(weight.at(i), wanted, slack + spacing(wanted, shape.weight_dtype)) << "at " << i;
    }
    expect_moments(exact);
  }

  void expect_moments(const std::vector<Element>& exact) const {
    for (std::size_t m = 0; m < moments.size(); ++m) {
      SCOPED_TRACE("moment " + std::to_string(m));
      std::vector<double> values;
      std::vector<double> units;
      for (const Element& each : exact) {
        const double square = m == 0 && is_relative() ? each.moments.at(divisor) : 0;
        values.push_back(each.moments.at(m));
        units.push_back(square > 0 ? std::sqrt(square) : 1);
      }
      moments[m].expect_holds(values, units);
    }
  }

  void expect_same_bits(const Trainee& other) const {
    EXPECT_TRUE(same_floats(weight.values(), other.weight.values()));
    for (std::size_t m = 0; m < moments.size(); ++m) moments[m].expect_same_bits(other.moments[m]);
  }
};

}  // namespace pumice::test
