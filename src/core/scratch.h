// Where an operator gets its temporary arrays.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace pumice {

class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  virtual ~Scratch() = default;

  // Uninitialized, at a multiple of 16 bytes. It serves the work queued while this object lives.
  template <class T>
  T* take(std::int64_t count) {
    return static_cast<T*>(allocate(round_up(count * std::int64_t{sizeof(T)}, 16)));
  }

 private:
  virtual void* allocate(std::int64_t bytes) = 0;
};

// Successive parts of a caller's workspace. Without one, it only adds up their sizes.
class WorkspaceScratch final : public Scratch {
 public:
  explicit WorkspaceScratch(void* workspace = nullptr) : start_(static_cast<char*>(workspace)) {}
  [[nodiscard]] std::int64_t bytes_taken() const { return taken_; }

 private:
  void* allocate(std::int64_t bytes) override;

  char* start_;
  std::int64_t taken_ = 0;
};

// The bytes that constructing a `Space` from a Scratch and `arguments` takes.
template <class Space, class... Arguments>
std::int64_t bytes_for(const Arguments&... arguments) {
  WorkspaceScratch counter;
  [[maybe_unused]] const Space space(counter, arguments...);
  return counter.bytes_taken();
}

}  // namespace pumice
