// Pumice borrows memory: these lend it a std::vector's.
#pragma once

#include <pumice/norm.h>
#include <pumice/sparse.h>

#include <cstdint>
#include <initializer_list>
#include <type_traits>
#include <vector>

using Floats = std::vector<float>;

template <class T>
pumice::Buffer buffer_of(std::vector<T>& values) {
  pumice::DType dtype = pumice::DType::uint8;
  if (std::is_same_v<T, float>) dtype = pumice::DType::float32;
  if (std::is_same_v<T, std::int32_t>) dtype = pumice::DType::int32;
  if (std::is_same_v<T, std::int64_t>) dtype = pumice::DType::int64;
  return {.data = values.data(), .count = std::ssize(values), .dtype = dtype, .device = {}};
}

template <class T>
pumice::TensorView view_of(std::vector<T>& values, std::initializer_list<std::int64_t> sizes) {
  return pumice::TensorView::contiguous(values.data(), buffer_of(values).dtype, sizes);
}

// Calls an operator with the scratch memory that it asks for.
template <class Operator, class Arguments>
auto run(const Operator& call, const Arguments& arguments) {
  std::vector<std::uint8_t> workspace(pumice::workspace_bytes(arguments));
  return call(arguments, buffer_of(workspace), {});
}
