#include "core/checks.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "core/buffers.h"
#include "core/strides.h"
#include "pumice/error.h"

namespace pumice {

void check_floating(std::string_view op, std::string_view argument, DType dtype) {
  if (dtype != DType::float32 && dtype != DType::bfloat16 && dtype != DType::float16) {
    throw ArgumentError(op, argument, "float32, bfloat16 or float16", to_string(dtype));
  }
}

void check_dtype(std::string_view op, std::string_view argument, DType dtype, DType expected) {
  if (dtype != expected) throw ArgumentError(op, argument, to_string(expected), to_string(dtype));
}

void check_device(std::string_view op, std::string_view argument, Device device, Device expected) {
  if (device != expected) {
    throw ArgumentError(op, argument, "on " + to_string(expected), to_string(device));
  }
}

void check_buffer(std::string_view op, std::string_view argument, const Buffer& buffer, DType dtype,
                  std::int64_t count, Device device) {
  if (count > 0 && !buffer.present()) throw ArgumentError(op, argument, "present", "nothing");
  check_dtype(op, argument, buffer.dtype, dtype);
  if (buffer.count != count) {
    throw ArgumentError(op, argument, std::to_string(count) + " elements",
                        std::to_string(buffer.count));
  }
  check_device(op, argument, buffer.device, device);
}

void check_floating_buffer(std::string_view op, std::string_view argument, const Buffer& buffer,
                           std::int64_t count, Device device) {
  check_floating(op, argument, buffer.dtype);
  check_buffer(op, argument, buffer, buffer.dtype, count, device);
}

void check_shape(std::string_view op, std::string_view argument, const TensorView& view,
                 std::initializer_list<std::int64_t> shape) {
  if (!std::ranges::equal(view.shape(), shape)) {
    throw ArgumentError(op, argument, "of shape " + to_string(shape), to_string(view.shape()));
  }
}

void check_contiguous_rows(std::string_view op, std::string_view argument, const TensorView& view) {
  const int last = view.rank - 1;
  if (view.count() > 0 && last >= 0 && view.sizes.at(last) > 1 && view.strides.at(last) != 1) {
    throw ArgumentError(op, argument, "contiguous in its last dimension",
                        "a stride of " + std::to_string(view.strides.at(last)));
  }
}

void check_distinct_elements(std::string_view op, std::string_view argument,
                             const TensorView& view) {
  if (may_overlap_itself(view)) {
    throw ArgumentError(op, argument, "a tensor whose elements each have their own memory",
                        "an expanded or overlapping view of shape " + to_string(view.shape()));
  }
}

void check_workspace(std::string_view op, const Buffer& workspace, std::int64_t bytes,
                     Device device) {
  if (bytes == 0) return;
  const std::int64_t given = workspace.present() ? bytes_of(workspace) : 0;
  if (given < bytes) {
    throw ArgumentError(op, "workspace", "at least " + std::to_string(bytes) + " bytes",
                        std::to_string(given));
  }
  if (reinterpret_cast<std::uintptr_t>(workspace.data) % 16 != 0) {
    throw ArgumentError(op, "workspace", "aligned to 16 bytes", "an unaligned address");
  }
  check_device(op, "workspace", workspace.device, device);
}

std::string number_text(double value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), value).ptr};
}

}  // namespace pumice
