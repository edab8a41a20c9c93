#include "core/scratch.h"

namespace pumice {

void* WorkspaceScratch::allocate(std::int64_t bytes) {
  void* const part = start_ == nullptr ? nullptr : start_ + taken_;
  taken_ += bytes;
  return part;
}

}  // namespace pumice
