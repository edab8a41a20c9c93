// Memory that the library owns, on the host or on a card.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "pumice/tensor.h"

namespace pumice::optim {

// Starts as zeros, for the work queued on `stream`.
class Storage {
 public:
  Storage() = default;
  Storage(std::int64_t count, DType dtype, Stream stream);

  [[nodiscard]] const Buffer& buffer() const { return buffer_; }

 private:
  std::unique_ptr<void, std::function<void(void*)>> memory_;
  Buffer buffer_;
};

// Both wait for the stream.
void read_buffer(const Buffer& from, void* host, Stream stream);
void write_buffer(const void* host, const Buffer& to, Stream stream);

}  // namespace pumice::optim
