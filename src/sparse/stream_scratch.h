#pragma once

#include <vector>

#include "core/scratch.h"
#include "pumice/runtime.h"
#include "pumice/tensor.h"

namespace pumice {

// From CUDA's stream-ordered allocator, for the public functions that take no workspace.
class StreamScratch final : public Scratch {
 public:
  explicit StreamScratch(Stream stream) : stream_(stream) {}
  ~StreamScratch() override;

 private:
  void* allocate(std::int64_t bytes) override;

  Stream stream_;
  Backend backend_ = Backend::cuda;
  std::vector<void*> taken_;
};

}  // namespace pumice
