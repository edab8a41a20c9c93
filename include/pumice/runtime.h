// Process-wide choices: the back end that serves CPU tensors, and the threads that run it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace pumice {

std::string version();

// `simt` runs the CUDA kernels on the CPU. It exists only in development builds.
enum class Backend : std::uint8_t { scalar, avx2, avx512, neon, simt, cuda };

std::string to_string(Backend backend);

// Those that can serve CPU tensors in this build on this processor.
std::vector<Backend> cpu_backends();

// The fastest one, unless PUMICE_BACKEND or set_cpu_backend names another.
Backend cpu_backend();
void set_cpu_backend(std::string_view name);

// One line for people to read: whether CUDA kernels were built, and the devices that they can use.
std::string cuda_status();

// Calls `body(begin, end, context)` on disjoint ranges that cover [0, count), and waits for them.
struct ThreadPool {
  using Body = void (*)(std::int64_t begin, std::int64_t end, void* context);
  void (*parallel_for)(std::int64_t count, Body body, void* context);
  int (*thread_count)();
};

// Replaces the default, OpenMP. Call it before any operator runs.
void set_thread_pool(ThreadPool pool);
int thread_count();

}  // namespace pumice
