// Runs a test's body on each back end.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <vector>

#include "core/dispatch.h"
#include "pumice/runtime.h"

namespace pumice::test {

// Serves CPU tensors with `backend` until the end of the scope.
class ScopedBackend {
 public:
  explicit ScopedBackend(Backend backend) { set_cpu_backend(to_string(backend)); }
  ~ScopedBackend() { set_cpu_backend(to_string(previous_)); }
  ScopedBackend(const ScopedBackend&) = delete;
  ScopedBackend& operator=(const ScopedBackend&) = delete;

 private:
  Backend previous_ = cpu_backend();
};

// All that can serve CPU tensors, or only the one that PUMICE_BACKEND names: emulators are slow.
inline std::vector<Backend> tested_backends() {
  const char* forced = std::getenv("PUMICE_BACKEND");
  std::vector<Backend> backends = cpu_backends();
  if (forced == nullptr || *forced == '\0') return backends;
  std::erase_if(backends, [&](Backend backend) { return to_string(backend) != forced; });
  EXPECT_FALSE(backends.empty()) << "PUMICE_BACKEND=" << forced << " is not available";
  return backends;
}

// Calls `body(backend)` with each back end chosen in turn, and names it in failures.
template <class Body>
void for_each_backend(const Body& body) {
  for (const Backend backend : tested_backends()) {
    SCOPED_TRACE("on back end " + to_string(backend));
    const ScopedBackend chosen(backend);
    body(backend);
  }
}

// The same without the SIMT executor, for kernels that have only a *_cpu.cpp.
template <class Body>
void for_each_instruction_set(const Body& body) {
  for_each_backend([&](Backend backend) {
    if (!runs_cuda_kernels(backend)) body(backend);
  });
}

}  // namespace pumice::test
