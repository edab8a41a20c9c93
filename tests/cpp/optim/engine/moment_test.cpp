// Every row of the format table goes through these tests.
#include "optim/engine/moment.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>
#include <string>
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

struct Stored {
  const StateFormat* format;
  bool is_signed;
  int count;
  int block_size = tile_size;
  Coding coding = format->coding(is_signed);
  std::vector<std::uint8_t> bytes =
      std::vector<std::uint8_t>(ceil_div(std::int64_t{count} * format->value_bits, 8));
  std::vector<float> scales = std::vector<float>(scale_count(), 3);

  [[nodiscard]] std::int64_t scale_count() const {
    if (block_size == tile_size) return format->scale_count(count);
    return block_size == 0 ? 1 : ceil_div(count, block_size);
  }

  Moment moment() {
    return {.codec = coding.codec,
            .values = {.data = bytes.data(),
                       .count = format->value_count(count),
                       .dtype = coding.dtype},
            .scales = buffer_of(scales, DType::float32),
            .block_size = block_size};
  }

  // Their size changes from tile to tile, so that no scale serves for another.
  [[nodiscard]] std::vector<float> sample() const {
    test::Draws draws(5);
    std::vector<float> values(count);
    for (int i = 0; i < count; ++i) {
      const float value = std::ldexp(draws.value(), i / tile_size % 3);
      values[i] = is_signed ? value : std::abs(value);
    }
    return values;
  }

  void encode(std::vector<float> values) {
    encode_moment("test", buffer_of(values, DType::float32), moment(), nullptr);
  }

  std::vector<float> decoded() {
    std::vector<float> values(count, -1);
    decode_moment("test", moment(), buffer_of(values, DType::float32), nullptr);
    return values;
  }

  // Whether SGD can keep its momentum so. A root's gain would not start afresh, as it does here.
  [[nodiscard]] bool suits_sgd() const {
    return !format->is_relative && coding.codec != Codec::root16;
  }

  // One step of SGD from weights of zero, which it returns.
  std::vector<float> step(double momentum, std::vector<float> gradient) {
    std::vector<float> weight(count);
    const Options options{.rule = Rule::sgd, .lr = 1, .momentum = momentum, .keeps_momentum = true};
    Step step("test", options, {}, Device{});
    step.add({.weight = TensorView::contiguous(weight.data(), DType::float32, {count}),
              .gradient = TensorView::contiguous(gradient.data(), DType::float32, {count}),
              .moments = {moment()},
              .moment_count = 1,
              .step = 1});
    step.run(test::Workspace(step.workspace_bytes()).buffer(), nullptr);
    return weight;
  }
};

template <class Body>
void for_each_moment(const Body& body) {
  for (const StateFormat& format : state_formats) {
    for (const bool is_signed : {true, false}) {
      if (format.coding(is_signed).codec == Codec::tapered_unsigned) continue;
      SCOPED_TRACE(std::string(format.name) + (is_signed ? ", signed" : ", divisor"));
      for (const int count : {0, 1, 256, 1301}) body(Stored{&format, is_signed, count});
      if (!format.has_table) continue;
      for (const int count : {0, 1301}) {
        for (const int block_size : {0, 512}) body(Stored{&format, is_signed, count, block_size});
      }
    }
  }
}

TEST(Moments, AreEncodedAndDecodedAsAStepDoesIt) {
  test::for_each_backend([](Backend) {
    for_each_moment([](Stored stored) {
      if (!stored.suits_sgd()) return;
      Stored stepped = stored;
      stepped.step(0, stored.sample());
      stored.encode(stored.sample());
      ASSERT_TRUE(stored.bytes == stepped.bytes);
      ASSERT_TRUE(test::same_floats(stored.scales, stepped.scales));

      const std::vector<float> values = stored.decoded();
      const std::vector<float> moved = stepped.step(1, std::vector<float>(stored.count));
      for (int i = 0; i < stored.count; ++i) ASSERT_EQ(values[i], -moved[i]) << i;
    });
  });
}

TEST(Moments, ComeBackNearTheirValues) {
  for_each_moment([](Stored stored) {
    const std::vector<float> values = stored.sample();
    stored.encode(values);
    const std::vector<float> decoded = stored.decoded();
    // The coarsest format is E5M2, with two bits of mantissa.
    const double slack = stored.format->block_size == 0 ? 0 : 0.25;
    for (int i = 0; i < stored.count; ++i) {
      if (stored.format->value_bits >= 8 || values[i] == 0) {
        ASSERT_NEAR(decoded[i], values[i], slack * std::abs(values[i])) << i;
      } else if (stored.is_signed) {
        ASSERT_NEAR(decoded[i], values[i], stored.scales[i / tile_size]) << i;
      } else {
        ASSERT_NEAR(std::log2(decoded[i] / values[i]), 0, 2) << i;
      }
    }
  });
}

TEST(Moments, OfFormatOneAreDecoded) {
  Stored stored{&format_of("test", Codec::tapered_unsigned), false, 256};
  for (int code = 0; code < 256; ++code) stored.bytes[code] = code;
  test::for_each_backend([&](Backend) {
    const std::vector<float> decoded = stored.decoded();
    for (int code = 0; code < 256; ++code) {
      ASSERT_FLOAT_EQ(decoded[code], 3 * test::tapered_level(code, 4));
    }
  });
}

TEST(Moments, RangedCodesKeepTheirPrecisionOverAnyRange) {
  for (const Codec codec : {Codec::root8, Codec::root16, Codec::ranged16}) {
    for (const int binades : {0, 1, 7, 8, 31, 63, 64, 200, 250}) {
      SCOPED_TRACE(testing::Message() << "codec " << static_cast<int>(codec) << ", " << binades);
      Stored stored{&format_of("test", codec), codec == Codec::ranged16, 256};
      std::vector<float> values(256);
      for (int i = 1; i < 256; ++i) {
        values[i] = std::exp2(127.999F - (static_cast<float>(binades * (i - 1)) / 254));
      }
      const double spacing = 2.1 * (binades + 1) / (codec == Codec::root8 ? 255 : 32767);
      test::for_each_backend([&](Backend) {
        stored.encode(values);
        const std::vector<float> decoded = stored.decoded();
        EXPECT_EQ(std::popcount(std::bit_cast<std::uint32_t>(stored.scales[0])) % 2, 0);
        EXPECT_EQ(decoded[0], 0);
        for (int i = 1; i < 256; ++i) {
          ASSERT_NEAR(std::log(decoded[i] / values[i]), 0, spacing + 0x1p-12) << i;
        }
      });
    }
  }
}

TEST(Moments, WithScalesStoreInfinityAndNanAsZero) {
  test::for_each_backend([](Backend) {
    for_each_moment([](Stored stored) {
      if (stored.count < tile_size) return;
      std::vector<float> values = stored.sample();
      Stored expected = stored;
      values[3] = values[200] = 0;
      expected.encode(values);
      values[3] = std::numeric_limits<float>::infinity();
      values[200] = std::numeric_limits<float>::quiet_NaN();
      stored.encode(values);
      const bool has_scales = stored.format->block_size > 0;
      ASSERT_TRUE(test::same_floats(stored.decoded(), has_scales ? expected.decoded() : values));
    });
  });
}

TEST(Moments, TakeSixteenBitValuesAndSpanChunks) {
  constexpr int count = cpu_chunk_size + 300;
  test::for_each_backend([](Backend) {
    test::Tensor halves(count, DType::bfloat16, test::Layout::contiguous, 1);
    const Buffer values{.data = halves.view().data, .count = count, .dtype = DType::bfloat16};
    const std::vector<float> exact = halves.values();
    Stored stored{&format_of("test", Codec::float16_signed), true, count};
    encode_moment("test", values, stored.moment(), nullptr);
    for (int i = 0; i < count; ++i) halves.set(i, 9);
    decode_moment("test", stored.moment(), values, nullptr);
    EXPECT_TRUE(test::same_floats(halves.values(), exact));
  });
}

TEST(Moments, AreCheckedBeforeAnythingIsWritten) {
  const auto expect_refused = [](const std::string& word, auto damage) {
    Stored stored{&format_of("test", Codec::ratio8), true, 600};
    const Stored before = stored;
    std::vector<float> values = stored.sample();
    Moment moment = stored.moment();
    damage(moment);
    const std::string error = test::error_from(
        [&] { encode_moment("test", buffer_of(values, DType::float32), moment, nullptr); });
    EXPECT_NE(error.find(word), std::string::npos) << error;
    EXPECT_TRUE(stored.bytes == before.bytes && stored.scales == before.scales);
  };
  expect_refused("600", [](Moment& moment) { --moment.values.count; });
  expect_refused("int8", [](Moment& moment) { moment.values.dtype = DType::float32; });
  expect_refused("scales", [](Moment& moment) { --moment.scales.count; });
  expect_refused("block size", [](Moment& moment) { moment.block_size = 512; });
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange)
  expect_refused("codec", [](Moment& moment) { moment.codec = static_cast<Codec>(200); });
}

TEST(StateFormats, SmallTensorsKeepFloat32) {
  EXPECT_EQ(format_for("test", {}, "exp_avg", 8, 4095).name, "float32");
  EXPECT_EQ(format_for("test", {}, "exp_avg", 8, 4096).name, "relative8");
  EXPECT_EQ(format_for("test", {}, "exp_avg", 32, 4096).name, "float32");
  for (const int bits : {0, 16}) {
    EXPECT_NE(test::error_from([&] { format_for("test", {}, "exp_avg", bits, 1); }).find("8 or 32"),
              std::string::npos);
  }
}

}  // namespace
}  // namespace pumice::optim
