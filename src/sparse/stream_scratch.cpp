#include "sparse/stream_scratch.h"

#include "simt/device.h"

namespace pumice {

void* StreamScratch::allocate(std::int64_t bytes) {
  if (bytes == 0) return nullptr;
  backend_ = backend_for(stream_.device);
  taken_.reserve(taken_.size() + 1);
  return taken_.emplace_back(PUMICE_DEVICE_KERNEL(backend_, allocate_async)(bytes, stream_));
}

StreamScratch::~StreamScratch() {
  for (void* part : taken_) PUMICE_DEVICE_KERNEL(backend_, free_async)(part, stream_);
}

}  // namespace pumice
