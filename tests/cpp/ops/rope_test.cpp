#include "pumice/rope.h"

#include <gtest/gtest.h>

#include "support/arrays.h"
#include "support/backends.h"
#include "support/errors.h"

namespace pumice {
namespace {

using test::Array;
using test::Values;

constexpr std::int64_t heads = 2;
constexpr std::int64_t length = 3;

// The heads of each position share its tables, and four features do not turn.
void check(bool interleaved, bool transposed, DType dtype, std::int64_t pairs) {
  const std::int64_t turned = 2 * pairs;
  const std::int64_t width = turned + 4;
  const Values x = test::draw(length * heads * width, 1);
  const Values cos = test::draw(length * turned, 2);
  const Values sin = test::draw(length * turned, 3);
  Values expected = x;
  for (std::int64_t row = 0; row < length * heads; ++row) {
    const std::int64_t at = row * width;
    const std::int64_t angle = row / heads * turned;
    for (std::int64_t pair = 0; pair < pairs; ++pair) {
      const std::int64_t i = interleaved ? 2 * pair : pair;
      const std::int64_t j = interleaved ? i + 1 : i + pairs;
      double above = -sin[angle + i];
      double below = sin[angle + j];
      if (transposed) std::swap(above, below);
      expected[at + i] = (x[at + i] * cos[angle + i]) + (x[at + j] * above);
      expected[at + j] = (x[at + j] * cos[angle + j]) + (x[at + i] * below);
    }
  }

  Array input(x, dtype);
  Array cosines(cos, DType::float32);
  Array sines(sin, dtype);
  Array output(input.count(), dtype);
  const auto by_head = [&](Array& array) {
    TensorView view = array.view({heads, length, width});
    view.strides = {width, heads * width, 1};
    return view;
  };
  rope({interleaved, transposed, by_head(input), cosines.view({length, turned}),
        sines.view({1, length, turned}), by_head(output)});
  EXPECT_LT(output.error_from(expected), 1);
}

TEST(Rope, MatchesDouble) {
  test::for_each_backend([](Backend) {
    for (const int form : {0, 1, 2, 3}) {
      test::for_each_dtype_and_width(
          [&](DType dtype, std::int64_t pairs) { check(form >= 2, form % 2 == 1, dtype, pairs); });
    }
  });
}

TEST(Rope, RefusesTablesThatDoNotFit) {
  Array input(24, DType::float32);
  Array output(24, DType::float32);
  Array table(30, DType::float32);
  const auto error_for = [&](const TensorView& cos, const TensorView& sin) {
    return test::error_from([&] {
      rope({.input = input.view({3, 8}), .cos = cos, .sin = sin, .output = output.view({3, 8})});
    });
  };
  const TensorView fitting = table.view({3, 8});
  EXPECT_EQ(error_for(table.view({3, 7}), fitting),
            "rope: expected cos to be of an even last size, at most 8, got [3, 7]");
  EXPECT_EQ(error_for(table.view({3, 10}), fitting),
            "rope: expected cos to be of an even last size, at most 8, got [3, 10]");
  for (const TensorView& sin : {table.view({2, 8}), table.view({3, 1}), table.view({1, 3, 8})}) {
    EXPECT_EQ(error_for(fitting, sin),
              "rope: expected sin to be of last size 8 and broadcastable to [3, 8], got " +
                  to_string(sin.shape()));
  }
}

}  // namespace
}  // namespace pumice
