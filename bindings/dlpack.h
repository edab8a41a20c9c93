// The part of the DLPack 1.x binary interface that Pumice uses.
#pragma once

#include <cstdint>

namespace pumice::dlpack {

constexpr std::uint32_t major_version = 1;

constexpr std::int32_t cpu_device = 1;
constexpr std::int32_t cuda_device = 2;
constexpr std::int32_t pinned_host_device = 3;

constexpr std::uint8_t signed_code = 0;
constexpr std::uint8_t unsigned_code = 1;
constexpr std::uint8_t float_code = 2;
constexpr std::uint8_t bfloat_code = 4;

struct Tensor {
  void* data;
  std::int32_t device_type;
  std::int32_t device_index;
  std::int32_t rank;
  std::uint8_t type_code;
  std::uint8_t type_bits;
  std::uint16_t type_lanes;
  const std::int64_t* sizes;
  const std::int64_t* strides;
  std::uint64_t byte_offset;
};

// A tensor whose receiver calls `deleter` when it is done with the memory.
struct ManagedTensor {
  std::uint32_t major;
  std::uint32_t minor;
  void* owner;
  void (*deleter)(ManagedTensor* self);
  std::uint64_t flags;
  Tensor tensor;
};

// Its functions return nonzero with a Python exception set.
struct ExchangeTable {
  std::uint32_t major;
  std::uint32_t minor;
  const ExchangeTable* older;
  void* unused_functions[2];
  int (*adopt_tensor)(ManagedTensor* tensor, void** object);
  int (*borrow_tensor)(void* object, Tensor* out);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_index, void** out);
};

}  // namespace pumice::dlpack
