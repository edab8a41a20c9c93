// Borrowed views of the caller's memory. Pumice never owns or frees what they point to.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

namespace pumice {

enum class DType : std::uint8_t {
  float32,
  bfloat16,
  float16,
  float64,
  int8,
  uint8,
  int32,
  int64,
  int16
};

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::int8:
    case DType::uint8:
      return 1;
    case DType::bfloat16:
    case DType::float16:
    case DType::int16:
      return 2;
    case DType::float32:
    case DType::int32:
      return 4;
    case DType::float64:
    case DType::int64:
      return 8;
  }
  return 0;
}

struct Device {
  enum class Kind : std::uint8_t { cpu, cuda };
  Kind kind = Kind::cpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

// Where work is queued. `handle` is a cudaStream_t, and is unused on the CPU.
struct Stream {
  Device device;
  void* handle = nullptr;
};

// Contiguous elements whose shape does not matter. A default-constructed one means "absent".
struct Buffer {
  void* data = nullptr;
  std::int64_t count = 0;
  DType dtype = DType::float32;
  Device device;

  [[nodiscard]] bool present() const { return data != nullptr; }
};

// Sizes and strides count elements, outermost dimension first.
struct TensorView {
  static constexpr int max_rank = 8;

  void* data = nullptr;
  DType dtype = DType::float32;
  Device device;
  int rank = 0;
  std::array<std::int64_t, max_rank> sizes{};
  std::array<std::int64_t, max_rank> strides{};

  static TensorView contiguous(void* data, DType dtype, std::initializer_list<std::int64_t> sizes,
                               Device device = {});

  [[nodiscard]] std::span<const std::int64_t> shape() const {
    return {sizes.data(), static_cast<std::size_t>(rank)};
  }
  [[nodiscard]] std::int64_t count() const;
  [[nodiscard]] bool is_contiguous() const;
};

std::string to_string(DType dtype);
std::string to_string(Device device);
std::string to_string(std::span<const std::int64_t> shape);

}  // namespace pumice
