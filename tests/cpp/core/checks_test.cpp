#include "core/checks.h"

#include <gtest/gtest.h>

#include <array>
#include <limits>

#include "support/errors.h"

namespace pumice {
namespace {

using test::error_from;

constexpr Device cpu;
constexpr Device second_gpu{.kind = Device::Kind::cuda, .index = 1};

TEST(Checks, FloatingMeansTheThreeTrainingFormats) {
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
    EXPECT_NO_THROW(check_floating("op", "x", dtype));
  }
  for (const DType dtype : {DType::float64, DType::int8, DType::uint8, DType::int32}) {
    EXPECT_EQ(error_from([&] { check_floating("op", "x", dtype); }),
              "op: expected x to be float32, bfloat16 or float16, got " + to_string(dtype));
  }
}

TEST(Checks, DevicesDifferByIndexToo) {
  EXPECT_NO_THROW(check_device("op", "x", second_gpu, second_gpu));
  EXPECT_EQ(error_from([] { check_device("op", "x", {.kind = Device::Kind::cuda}, second_gpu); }),
            "op: expected x to be on cuda:1, got cuda:0");
}

TEST(Checks, ABufferErrorNamesWhatIsWrong) {
  std::array<float, 4> data{};
  const auto check = [](const Buffer& buffer) {
    return error_from([&] { check_buffer("op", "x", buffer, DType::float32, 4, cpu); });
  };
  EXPECT_NO_THROW(check_buffer("op", "x", {data.data(), 4}, DType::float32, 4, cpu));
  EXPECT_EQ(check({}), "op: expected x to be present, got nothing");
  EXPECT_EQ(check({data.data(), 3}), "op: expected x to be 4 elements, got 3");
  EXPECT_EQ(check({data.data(), 4, DType::int32}), "op: expected x to be float32, got int32");
  EXPECT_EQ(check({data.data(), 4, DType::float32, second_gpu}),
            "op: expected x to be on cpu, got cuda:1");
}

TEST(Checks, AWorkspaceIsLargeEnoughAlignedAndOnTheDevice) {
  alignas(16) std::array<std::uint8_t, 48> data{};
  const auto check = [](const Buffer& workspace) {
    return error_from([&] { check_workspace("op", workspace, 32, cpu); });
  };
  EXPECT_NO_THROW(check_workspace("op", {}, 0, second_gpu));
  EXPECT_NO_THROW(check_workspace("op", {data.data(), 32, DType::uint8}, 32, cpu));
  EXPECT_EQ(check({nullptr, 32}), "op: expected workspace to be at least 32 bytes, got 0");
  EXPECT_EQ(check({data.data(), 31, DType::uint8}),
            "op: expected workspace to be at least 32 bytes, got 31");
  EXPECT_EQ(check({data.data() + 8, 32, DType::uint8}),
            "op: expected workspace to be aligned to 16 bytes, got an unaligned address");
  EXPECT_EQ(check({data.data(), 32, DType::uint8, second_gpu}),
            "op: expected workspace to be on cpu, got cuda:1");
}

TEST(Checks, NumbersAreShortAndKeepEveryDigit) {
  EXPECT_EQ(number_text(0.1), "0.1");
  EXPECT_EQ(number_text(-1e-30), "-1e-30");
  EXPECT_EQ(number_text(std::numeric_limits<double>::lowest()), "-1.7976931348623157e+308");
  EXPECT_EQ(number_text(std::numeric_limits<double>::quiet_NaN()), "nan");
}

}  // namespace
}  // namespace pumice
