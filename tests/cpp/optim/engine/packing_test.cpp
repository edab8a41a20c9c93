#include "optim/engine/packing.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <vector>

#include "formats/levels.h"
#include "optim/engine/step.h"
#include "optim/tensors.h"
#include "support/backends.h"
#include "support/errors.h"
#include "support/floats.h"

namespace pumice::optim {
namespace {

using test::buffer_of;
using test::Layout;
using test::Tensor;

constexpr int count = 777;

struct Packed {
  std::vector<std::int8_t> codes = std::vector<std::int8_t>(count, 5);
  std::vector<float> scales = std::vector<float>(ceil_div(count, tile_size), 7);

  void take(Tensor& gradient, bool adds, std::uint64_t key) {
    pack_gradient("test", gradient.view(), buffer_of(codes, DType::int8),
                  buffer_of(scales, DType::float32), adds, key, nullptr);
  }
  [[nodiscard]] double at(int i) const {
    return test::tapered_level(codes[i], 2) * scales[i / tile_size];
  }
  TensorView view() { return TensorView::contiguous(codes.data(), DType::int8, {count}); }
  Scaling scaling() {
    return {.encoding = Encoding::tapered, .scale = buffer_of(scales, DType::float32)};
  }
  double sum_of_squares() {
    Gradients list("test", Device{}, false);
    list.add(view(), scaling());
    std::vector<double> sum(1);
    list.sum_squares(buffer_of(sum, DType::float64),
                     test::Workspace(list.workspace_bytes()).buffer(), nullptr);
    return sum[0];
  }
};

void step_sgd(const Parameter& parameter, double lr) {
  Step step("test", {.rule = Rule::sgd, .lr = lr}, {}, Device{});
  step.add(parameter);
  step.run(test::Workspace(step.workspace_bytes()).buffer(), nullptr);
}

TEST(PackedGradients, AccumulateWithoutBiasAndAlikeOnEveryBackend) {
  for (const DType dtype : test::floating_dtypes) {
    Tensor gradient(count, dtype, dtype == DType::float16 ? Layout::transposed : Layout::contiguous,
                    2);
    gradient.set(9, 0);
    std::vector<std::int8_t> first;
    test::for_each_backend([&](Backend) {
      Packed packed;
      for (int batch = 0; batch < 16; ++batch) packed.take(gradient, batch > 0, batch);
      double along = 0;
      double square = 0;
      for (int i = 0; i < count; ++i) {
        // The coarsest step is 1/64 of the largest value, which is under 32.
        ASSERT_NEAR(packed.at(i), 16 * gradient.at(i), 3) << i;
        along += packed.at(i) * gradient.at(i);
        square += 16 * gradient.at(i) * gradient.at(i);
      }
      EXPECT_NEAR(along / square, 1, 0.01);
      EXPECT_EQ(packed.at(9), 0);
      if (first.empty()) first = packed.codes;
      EXPECT_TRUE(packed.codes == first);
    });
  }
}

TEST(PackedGradients, AreReadByTheNormAndTheStep) {
  Tensor gradient(count, DType::float32, Layout::contiguous, 2);
  test::for_each_backend([&](Backend) {
    Packed packed;
    packed.take(gradient, false, 0);
    std::vector<float> weight(count);
    step_sgd({.weight = TensorView::contiguous(weight.data(), DType::float32, {count}),
              .gradient = packed.view(),
              .step = 1,
              .gradient_scaling = packed.scaling()},
             1);
    double square = 0;
    for (int i = 0; i < count; ++i) {
      ASSERT_FLOAT_EQ(weight[i], -packed.at(i)) << i;
      square += packed.at(i) * packed.at(i);
    }
    EXPECT_NEAR(packed.sum_of_squares(), square, 1e-5 * square);
  });
}

TEST(PackedGradients, StayNonFiniteUntilTheyAreOverwritten) {
  Tensor clean(count, DType::float32, Layout::contiguous, 2);
  Tensor poisoned = clean;
  poisoned.set(770, std::numeric_limits<float>::infinity());
  test::for_each_backend([&](Backend) {
    Packed packed;
    packed.take(poisoned, false, 0);
    packed.take(clean, true, 1);
    EXPECT_FALSE(std::isfinite(packed.sum_of_squares()));
    packed.take(clean, false, 2);
    EXPECT_TRUE(std::isfinite(packed.sum_of_squares()));
  });
}

struct Extended {
  Tensor weight;
  std::vector<std::int8_t> remainders = std::vector<std::int8_t>(count);

  void split(std::vector<float> values) {
    split_weight("test", buffer_of(values, DType::float32), weight.view(),
                 buffer_of(remainders, DType::int8), nullptr);
  }
  std::vector<float> joined() {
    std::vector<float> values(count);
    join_weight("test", weight.view(), buffer_of(remainders, DType::int8),
                buffer_of(values, DType::float32), nullptr);
    return values;
  }
  void step(Tensor& gradient, double lr, int number) {
    step_sgd({.weight = weight.view(),
              .gradient = gradient.view(),
              .step = number,
              .weight_remainders = buffer_of(remainders, DType::int8)},
             lr);
  }
};

template <class Body>
void for_each_extended(const Body& body) {
  test::for_each_backend([&](Backend) {
    body(Extended{{count, DType::bfloat16, Layout::transposed, 1}}, DType::bfloat16);
    body(Extended{{count, DType::float16, Layout::contiguous, 1}}, DType::float16);
  });
}

TEST(Remainders, HoldEightMoreBitsBesideANeighbouringValue) {
  test::Draws draws(4);
  std::vector<float> values(count);
  for (int i = 0; i < count; ++i) values[i] = std::ldexp(draws.value(), 12 - (i % 40));
  values[0] = 0;
  for_each_extended([&](Extended extended, DType dtype) {
    extended.split(values);
    const std::vector<float> joined = extended.joined();
    for (int i = 0; i < count; ++i) {
      const double spacing = test::spacing(values[i], dtype);
      ASSERT_NEAR(extended.weight.at(i), values[i], spacing) << i;
      ASSERT_NEAR(joined[i], values[i], 0.52 * spacing / 256) << i;
    }
    EXPECT_EQ(joined[0], 0);
  });
}

TEST(Remainders, LetTheModelShowChangesUnderHalfAUnit) {
  for_each_extended([&](Extended extended, DType dtype) {
    const double unit = test::spacing(1.5, dtype);
    for (const double mean : {-0.4, -0.2, -0.1, 0.1, 0.2, 0.4}) {
      std::vector<float> values(count);
      for (int i = 0; i < count; ++i) {
        values[i] = static_cast<float>(1.5 + (unit * mean * 2 * i / count));
      }
      extended.split(values);
      double shown = 0;
      for (int i = 0; i < count; ++i) shown += (extended.weight.at(i) - 1.5) / unit / count;
      EXPECT_NEAR(shown, mean, 0.02);
    }
  });
}

TEST(Remainders, LeaveZeroInfinityAndNanAsTheyAre) {
  for_each_extended([&](Extended extended, DType) {
    extended.remainders.assign(count, -128);
    const std::vector<float> special{0, INFINITY, -INFINITY, NAN};
    for (int i = 0; i < 4; ++i) extended.weight.set(i, special[i]);
    for (int round = 0; round < 2; ++round) {
      const std::vector<float> joined = extended.joined();
      ASSERT_TRUE(test::same_floats({joined.begin(), joined.begin() + 4}, special));
      extended.split(joined);
    }
  });
}

TEST(Remainders, GatherStepsTooSmallForSixteenBits) {
  Tensor gradient(count, DType::float32, Layout::contiguous, 2);
  for (int i = 0; i < count; i += 2) gradient.set(i, 0);
  for_each_extended([&](Extended extended, DType dtype) {
    extended.step(gradient, 0x1p-12, 1);
    const std::vector<float> before = extended.joined();
    for (int number = 2; number < 10; ++number) extended.step(gradient, 0x1p-15, number);
    const std::vector<float> after = extended.joined();
    for (int i = 0; i < count; ++i) {
      const double wanted = before[i] - (0x1p-12 * gradient.at(i));
      const double size = std::max<double>(std::abs(wanted), std::abs(before[i]));
      ASSERT_NEAR(after[i], wanted, i % 2 == 0 ? 0 : test::spacing(size, dtype) / 32) << i;
    }
  });
}

TEST(Remainders, AreRefusedForFloat32) {
  Extended extended{{count, DType::float32, Layout::contiguous, 1}};
  EXPECT_NE(test::error_from([&] { extended.joined(); }).find("bfloat16 or float16"),
            std::string::npos);
}

}  // namespace
}  // namespace pumice::optim
