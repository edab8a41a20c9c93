#include "core/buffers.h"

#include "core/huge_pages.h"

namespace pumice {

std::int64_t bytes_of(const Buffer& buffer) { return buffer.count * size_of(buffer.dtype); }

ByteRange byte_range(const Buffer& buffer) {
  if (!buffer.present() || buffer.count == 0) return {};
  const auto begin = reinterpret_cast<std::uintptr_t>(buffer.data);
  return {.begin = begin, .end = begin + bytes_of(buffer)};
}

Buffer part_of(const Buffer& buffer, std::int64_t first, std::int64_t count) {
  return {.data = static_cast<char*>(buffer.data) + (first * size_of(buffer.dtype)),
          .count = count,
          .dtype = buffer.dtype,
          .device = buffer.device};
}

void prepare_output(const Buffer& output) {
  if (output.device.kind == Device::Kind::cpu) advise_huge_pages(output.data, bytes_of(output));
}

}  // namespace pumice
