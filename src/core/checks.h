// Argument checks that several operators share. Each throws an ArgumentError.
#pragma once

#include <string_view>

#include "pumice/tensor.h"

namespace pumice {

// float32, bfloat16 or float16.
void check_floating(std::string_view op, std::string_view argument, DType dtype);

void check_dtype(std::string_view op, std::string_view argument, DType dtype, DType expected);

void check_device(std::string_view op, std::string_view argument, Device device, Device expected);

void check_buffer(std::string_view op, std::string_view argument, const Buffer& buffer, DType dtype,
                  std::int64_t count, Device device);

// Of any dtype that check_floating accepts.
void check_floating_buffer(std::string_view op, std::string_view argument, const Buffer& buffer,
                           std::int64_t count, Device device);

void check_shape(std::string_view op, std::string_view argument, const TensorView& view,
                 std::initializer_list<std::int64_t> shape);

// The last dimension has a stride of one.
void check_contiguous_rows(std::string_view op, std::string_view argument, const TensorView& view);

// For a tensor that is written in place.
void check_distinct_elements(std::string_view op, std::string_view argument,
                             const TensorView& view);

// At least `bytes` of uint8 at a multiple of 16 bytes.
void check_workspace(std::string_view op, const Buffer& workspace, std::int64_t bytes,
                     Device device);

// In the shortest form that reads back, unlike std::to_string.
std::string number_text(double value);

}  // namespace pumice
