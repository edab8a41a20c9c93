// The executor's counterpart of cuda_runtime.cpp. Work is done at once, so streams mean nothing.
#include <map>
#include <mutex>

#include "pumice/error.h"
#include "simt/executor/block.h"

namespace pumice::simt {

Index3 threadIdx, blockIdx, blockDim, gridDim;  // NOLINT(readability-identifier-naming)

void fill_zero_async(void* data, std::int64_t bytes, Stream stream) {
  fill_bytes_async(data, 0, bytes, stream);
}

void fill_bytes_async(void* data, std::uint8_t value, std::int64_t bytes, Stream /*stream*/) {
  if (bytes != 0) memset(data, value, static_cast<std::size_t>(bytes));
}

// Not zero, as fresh pages would be, so that a kernel which counts on that fails.
void* allocate_async(std::int64_t bytes, Stream /*stream*/) {
  const auto size = static_cast<std::size_t>(bytes);
  return memset(::operator new(size), 0x7B, size);
}

void free_async(void* data, Stream /*stream*/) noexcept { ::operator delete(data); }

void copy_to_host(void* to, const void* from, std::int64_t bytes, Stream /*stream*/) {
  if (bytes != 0) memcpy(to, from, static_cast<std::size_t>(bytes));
}

void copy_to_device(void* to, const void* from, std::int64_t bytes, Stream stream) {
  copy_to_host(to, from, bytes, stream);
}

// Few, so that small tests already go round a grid-stride loop, and odd, to leave remainders.
int multiprocessor_count(Device /*device*/) { return 3; }

void* device_pointer_for(void* host) { return host; }

namespace executor {
namespace {

enum class Order : std::uint8_t { forwards, backwards, alternating };

std::mutex one_launch_at_a_time;
Order order = Order::alternating;

bool runs_backwards(const char* name) {
  if (order != Order::alternating) return order == Order::backwards;
  static std::map<std::string, unsigned> launches;
  return launches[name]++ % 2 == 1;
}

Index3 index3(std::int64_t x, std::int64_t y, std::int64_t z) {
  return {
      .x = static_cast<unsigned>(x), .y = static_cast<unsigned>(y), .z = static_cast<unsigned>(z)};
}

}  // namespace

void set_order(std::string_view name) {
  const std::scoped_lock lock(one_launch_at_a_time);
  if (name == "forwards") {
    order = Order::forwards;
  } else if (name == "backwards") {
    order = Order::backwards;
  } else if (name == "alternating") {
    order = Order::alternating;
  } else {
    throw ArgumentError("set_simt_order", "name", "forwards, backwards or alternating",
                        "'" + std::string(name) + "'");
  }
}

void run_grid(const char* name, const LaunchShape& shape, Stream stream, void (*body)(const void*),
              const void* context) {
  if (stream.device.kind != Device::Kind::cpu) {
    throw BackendError(std::string(name) + ": the SIMT executor cannot run on " +
                       to_string(stream.device));
  }
  const std::scoped_lock lock(one_launch_at_a_time);
  const bool backwards = runs_backwards(name);
  blockDim = index3(shape.threads, 1, 1);
  gridDim = index3(shape.blocks, shape.blocks_y, 1);
  const std::int64_t count = shape.blocks * shape.blocks_y;
  for (std::int64_t turn = 0; turn < count; ++turn) {
    const std::int64_t block = backwards ? count - 1 - turn : turn;
    blockIdx = index3(block % shape.blocks, block / shape.blocks, 0);
    poison_shared_memory(shape.shared_bytes);
    std::string fault = run_block(body, context, backwards);
    if (shared_memory_was_overrun()) fault = "shared memory overrun";
    if (!fault.empty()) {
      throw BackendError(std::string(name) + ": " + fault + " (block " + std::to_string(block) +
                         ", run " + (backwards ? "backwards" : "forwards") + ")");
    }
  }
}

}  // namespace executor
}  // namespace pumice::simt
