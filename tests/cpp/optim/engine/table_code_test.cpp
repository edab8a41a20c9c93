#include "optim/engine/table_code.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "formats/levels.h"
#include "optim/tensors.h"
#include "support/backends.h"
#include "support/errors.h"

namespace pumice::optim {
namespace {

using test::buffer_of;

struct Coded {
  int count;
  DType dtype;
  int block_size;
  test::Tensor values{count, dtype, test::Layout::contiguous, 1};
  std::vector<std::uint8_t> codes = std::vector<std::uint8_t>(count);
  std::vector<float> scales = std::vector<float>(count == 0 ? 0 : block_of(count - 1) + 1, 99);
  std::vector<float> table = test::dynamic_table(true);

  [[nodiscard]] int block_of(int i) const { return block_size == 0 ? 0 : i / block_size; }

  void run(TableTask task) {
    run_table_task("test", task,
                   {.values = {.data = values.view().data, .count = count, .dtype = dtype},
                    .codes = buffer_of(codes, DType::uint8),
                    .scales = buffer_of(scales, DType::float32),
                    .table = buffer_of(table, DType::float32),
                    .block_size = block_size},
                   nullptr);
  }

  void expect_nearest_codes() const {
    for (int i = 0; i < count; ++i) {
      const double scale = scales[block_of(i)];
      const double target = scale == 0 ? 0 : values.at(i) / scale;
      const auto distance = [&](int code) {
        return std::abs(table[std::clamp(code, 0, 255)] - target);
      };
      ASSERT_LE(distance(codes[i]), std::min(distance(codes[i] - 1), distance(codes[i] + 1)) +
                                        (3e-7 * std::abs(target)))
          << "element " << i;
    }
  }

  void expect_decoded() const {
    for (int i = 0; i < count; ++i) {
      const float product = table[codes[i]] * scales[block_of(i)];
      ASSERT_NEAR(values.at(i), product, test::spacing(product, dtype) / 2) << "element " << i;
    }
  }
};

void check_round_trip(const Coded& given) {
  SCOPED_TRACE(std::to_string(given.count) + " in blocks of " + std::to_string(given.block_size));
  std::vector<float> largest(given.scales.size());
  for (int i = 0; i < given.count; ++i) {
    largest[given.block_of(i)] = std::max(largest[given.block_of(i)], std::abs(given.values.at(i)));
  }
  test::for_each_backend([&](Backend) {
    Coded coded = given;
    coded.run(TableTask::measure_and_encode);
    EXPECT_EQ(coded.scales, largest);
    coded.expect_nearest_codes();
    coded.run(TableTask::decode);
    coded.expect_decoded();
  });
}

TEST(TableCode, EveryDtypeBlockSizeAndTail) {
  for (const DType dtype : test::floating_dtypes) {
    for (const int block_size : {0, 32, 64, 256, 512}) {
      for (const int count : {1, 33, 256, 1061}) check_round_trip({count, dtype, block_size});
    }
  }
  check_round_trip({0, DType::float32, 64});
}

TEST(TableCode, OneScaleOverSeveralChunks) {
  Coded coded{cpu_chunk_size + 3, DType::float32, 0};
  coded.values.set(cpu_chunk_size + 1, -5);
  check_round_trip(coded);
}

TEST(TableCode, ABlockOfZerosStaysZero) {
  Coded coded{100, DType::float32, 32};
  for (int i = 32; i < 64; ++i) coded.values.set(i, 0);
  check_round_trip(coded);
}

TEST(TableCode, EncodesEachLevelUnderAGivenScaleAndClampsBeyond) {
  test::for_each_backend([](Backend) {
    Coded coded{258, DType::float32, 0};
    coded.scales = {4};
    for (int code = 0; code < 256; ++code) coded.values.set(code, 4 * coded.table[code]);
    coded.values.set(256, -9);
    coded.values.set(257, 9);
    coded.run(TableTask::encode);
    EXPECT_EQ(coded.scales[0], 4);
    for (int code = 0; code < 256; ++code) ASSERT_EQ(coded.codes[code], code);
    EXPECT_EQ(coded.codes[256], 0);
    EXPECT_EQ(coded.codes[257], 255);
  });
}

TEST(TableCode, RefusesAWrongSizeByName) {
  const auto expect_refused = [](const char* cause, auto damage) {
    Coded coded{100, DType::float32, 32};
    damage(coded);
    const std::string message = test::error_from([&] { coded.run(TableTask::decode); });
    EXPECT_NE(message.find(cause), std::string::npos) << message;
  };
  expect_refused("block size", [](Coded& coded) { coded.block_size = 16; });
  expect_refused("block size", [](Coded& coded) { coded.block_size = 48; });
  expect_refused("the codes", [](Coded& coded) { coded.codes.pop_back(); });
  expect_refused("the scales", [](Coded& coded) { coded.scales.pop_back(); });
  expect_refused("the code table", [](Coded& coded) { coded.table.pop_back(); });
}

}  // namespace
}  // namespace pumice::optim
