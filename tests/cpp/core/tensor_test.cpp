#include "pumice/tensor.h"

#include <gtest/gtest.h>

#include <utility>

#include "support/errors.h"

namespace pumice {
namespace {

TensorView of_shape(std::initializer_list<std::int64_t> sizes) {
  return TensorView::contiguous(nullptr, DType::float32, sizes);
}

TEST(TensorView, ContiguousIsRowMajor) {
  float data = 0;
  const Device device{.kind = Device::Kind::cuda, .index = 3};
  const auto view = TensorView::contiguous(&data, DType::bfloat16, {2, 3, 4}, device);
  EXPECT_EQ(view.data, &data);
  EXPECT_EQ(view.dtype, DType::bfloat16);
  EXPECT_EQ(view.device, device);
  EXPECT_EQ(to_string(view.shape()), "[2, 3, 4]");
  EXPECT_EQ(to_string(std::span(view.strides).first(3)), "[12, 4, 1]");
  EXPECT_TRUE(view.is_contiguous());
}

TEST(TensorView, CountsScalarsEmptyAndHugeTensors) {
  EXPECT_EQ(of_shape({}).count(), 1);
  EXPECT_EQ(of_shape({5, 0, 7}).count(), 0);
  EXPECT_EQ(of_shape({1 << 20, 1 << 20}).count(), std::int64_t{1} << 40);
}

TEST(TensorView, ATransposeIsNotContiguous) {
  TensorView view = of_shape({3, 3});
  std::swap(view.strides[0], view.strides[1]);
  EXPECT_FALSE(view.is_contiguous());
}

TEST(TensorView, StridesThatAreNeverTakenDoNotMatter) {
  TensorView unit = of_shape({4, 1, 2});
  unit.strides[1] = 99;
  EXPECT_TRUE(unit.is_contiguous());
  TensorView empty = of_shape({0, 2});
  empty.strides = {7, 7};
  EXPECT_TRUE(empty.is_contiguous());
}

TEST(TensorView, RefusesImpossibleShapes) {
  EXPECT_EQ(of_shape({1, 1, 1, 1, 1, 1, 1, 2}).count(), 2);
  EXPECT_EQ(test::error_from([] { of_shape({1, 1, 1, 1, 1, 1, 1, 1, 2}); }),
            "TensorView: expected sizes to be at most 8 long, got 9");
  EXPECT_EQ(test::error_from([] { of_shape({-2, -3}); }),
            "TensorView: expected sizes to be zero or more, got [-2, -3]");
}

TEST(DType, NamesEndWithTheSizeInBits) {
  for (const auto& [dtype, family] : {std::pair{DType::float32, "float"},
                                      {DType::bfloat16, "bfloat"},
                                      {DType::float16, "float"},
                                      {DType::float64, "float"},
                                      {DType::int8, "int"},
                                      {DType::uint8, "uint"},
                                      {DType::int32, "int"},
                                      {DType::int64, "int"}}) {
    EXPECT_EQ(to_string(dtype), family + std::to_string(8 * size_of(dtype)));
  }
}

}  // namespace
}  // namespace pumice
