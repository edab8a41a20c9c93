#include "optim/api/storage.h"

#include <cstring>
#include <new>

#include "core/buffers.h"
#include "core/huge_pages.h"
#include "simt/device.h"

namespace pumice::optim {
namespace {

constexpr std::align_val_t cache_line{64};

}  // namespace

Storage::Storage(std::int64_t count, DType dtype, Stream stream)
    : buffer_{.count = count, .dtype = dtype, .device = stream.device} {
  const Backend backend = backend_for(stream.device);
  const std::int64_t bytes = bytes_of(buffer_);
  if (bytes == 0) return;
  if (runs_cuda_kernels(backend)) {
    memory_ = {PUMICE_DEVICE_KERNEL(backend, allocate_async)(bytes, stream),
               [=](void* data) { PUMICE_DEVICE_KERNEL(backend, free_async)(data, stream); }};
    PUMICE_DEVICE_KERNEL(backend, fill_zero_async)(memory_.get(), bytes, stream);
  } else {
    memory_ = {::operator new(bytes, cache_line),
               [](void* data) { ::operator delete(data, cache_line); }};
    advise_huge_pages(memory_.get(), bytes);
    std::memset(memory_.get(), 0, bytes);
  }
  buffer_.data = memory_.get();
}

void read_buffer(const Buffer& from, void* host, Stream stream) {
  if (from.count == 0) return;
  const Backend backend = backend_for(from.device);
  if (runs_cuda_kernels(backend)) {
    read_from_device(backend, host, from.data, bytes_of(from), stream);
  } else {
    std::memcpy(host, from.data, bytes_of(from));
  }
}

void write_buffer(const void* host, const Buffer& to, Stream stream) {
  if (to.count == 0) return;
  const Backend backend = backend_for(to.device);
  if (runs_cuda_kernels(backend)) {
    PUMICE_DEVICE_KERNEL(backend, copy_to_device)(to.data, host, bytes_of(to), stream);
  } else {
    std::memcpy(to.data, host, bytes_of(to));
  }
}

}  // namespace pumice::optim
