#include <gtest/gtest.h>

#include <vector>

#include "support/backends.h"
#include "support/errors.h"
#include "support/sparse_rows.h"

namespace pumice::test {
namespace {

TEST(SparseDense, GoesToDenseAndBackInBothLayouts) {
  Integers indices = {1, 1099, 0, 5, 1, 0};
  Floats features = whole_numbers(3 * 35);
  for_each_backend([&](Backend) {
    for (const bool channels_first : {false, true}) {
      Floats memory(2 * 1100 * 35, NAN);
      TensorView dense = TensorView::contiguous(memory.data(), DType::float32, {2, 1100, 35});
      if (channels_first) dense.strides = {1100 * 35, 1, 1100};
      scatter_to_dense("test", buffer(features), buffer(indices), dense);
      EXPECT_EQ(memory[(5 * dense.strides[1]) + (2 * dense.strides[2])], features[35 + 2]);

      std::vector<std::uint8_t> active(2200, 9);
      std::vector<std::uint8_t> expected(2200);
      expected[5] = expected[1100] = expected[2199] = 1;
      find_active_cells("test", dense, {active.data(), 2200, DType::uint8});
      EXPECT_EQ(active, expected);
      Floats again(features.size());
      gather_from_dense("test", dense, buffer(indices), buffer(again));
      EXPECT_EQ(again, features);
    }
  });
}

TEST(SparseDense, TheLaterOfTwoRowsInACellStays) {
  Integers indices;
  Floats features;
  for (int row = 0; row < 600; ++row) {
    indices.insert(indices.end(), {0, row % 3});
    features.push_back(static_cast<float>(row));
  }
  for_each_backend([&](Backend) {
    // The executor runs successive launches in opposite orders.
    for (int launch = 0; launch < 2; ++launch) {
      Floats memory(4, NAN);
      scatter_to_dense("test", buffer(features), buffer(indices),
                       TensorView::contiguous(memory.data(), DType::float32, {1, 4, 1}));
      EXPECT_EQ(memory, Floats({597, 598, 599, 0}));
    }
  });
}

TEST(SparseDense, ThreadsShareManyCells) {
  Integers indices;
  for (int row = 0; row < many; ++row) indices.insert(indices.end(), {0, many - 1 - row});
  Floats features = whole_numbers(many);
  for_each_instruction_set([&](Backend) {
    Floats memory(many, NAN);
    const TensorView dense = TensorView::contiguous(memory.data(), DType::float32, {1, many, 1});
    scatter_to_dense("test", buffer(features), buffer(indices), dense);
    EXPECT_EQ(memory, Floats(features.rbegin(), features.rend()));
    Floats again(many);
    gather_from_dense("test", dense, buffer(indices), buffer(again));
    EXPECT_EQ(again, features);
  });
}

TEST(SparseDense, RefusesWhatWouldLeaveItsMemory) {
  for_each_backend([](Backend) {
    Floats features = {1};
    Floats memory(4, 5);
    Integers indices = {0, 4};
    const TensorView dense = TensorView::contiguous(memory.data(), DType::float32, {1, 4, 1});
    EXPECT_EQ(error_from([&] { scatter_to_dense("op", buffer(features), buffer(indices), dense); }),
              "op: expected indices[0, 1] to be at least 0 and below 4, got 4");
    EXPECT_EQ(memory, Floats(4, 5));
  });
}

}  // namespace
}  // namespace pumice::test
