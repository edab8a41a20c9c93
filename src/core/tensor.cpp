#include "pumice/tensor.h"

#include <algorithm>

#include "pumice/error.h"

namespace pumice {

TensorView TensorView::contiguous(void* data, DType dtype,
                                  std::initializer_list<std::int64_t> sizes, Device device) {
  if (sizes.size() > max_rank) {
    throw ArgumentError("TensorView", "sizes", "at most " + std::to_string(max_rank) + " long",
                        std::to_string(sizes.size()));
  }
  TensorView view{
      .data = data, .dtype = dtype, .device = device, .rank = static_cast<int>(sizes.size())};
  std::ranges::copy(sizes, view.sizes.begin());
  if (std::ranges::any_of(sizes, [](std::int64_t size) { return size < 0; })) {
    throw ArgumentError("TensorView", "sizes", "zero or more", to_string(view.shape()));
  }
  std::int64_t stride = 1;
  for (int d = view.rank - 1; d >= 0; --d) {
    view.strides[d] = stride;
    stride *= view.sizes[d];
  }
  return view;
}

std::int64_t TensorView::count() const {
  std::int64_t product = 1;
  for (const std::int64_t size : shape()) product *= size;
  return product;
}

bool TensorView::is_contiguous() const {
  std::int64_t expected = 1;
  for (int d = rank - 1; d >= 0; --d) {
    if (sizes[d] != 1 && strides[d] != expected) return count() == 0;
    expected *= sizes[d];
  }
  return true;
}

std::string to_string(DType dtype) {
  constexpr std::array names{"float32", "bfloat16", "float16", "float64", "int8",
                             "uint8",   "int32",    "int64",   "int16"};
  return names.at(static_cast<std::size_t>(dtype));
}

std::string to_string(Device device) {
  return device.kind == Device::Kind::cpu ? "cpu" : "cuda:" + std::to_string(device.index);
}

std::string to_string(std::span<const std::int64_t> shape) {
  std::string text = "[";
  for (const std::int64_t size : shape) {
    if (text.size() > 1) text += ", ";
    text += std::to_string(size);
  }
  return text + "]";
}

}  // namespace pumice
