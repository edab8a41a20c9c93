// Where one call of a sparse operator runs, and how the host reads what lies there.
#pragma once

#include <cstdlib>
#include <string_view>
#include <vector>

#include "core/checks.h"
#include "core/portable.h"
#include "simt/device.h"

namespace pumice {

struct Target {
  Backend backend;
  Stream stream;

  // The CPU's back ends ignore the stream.
  Target(std::string_view op, Device device, Stream queue)
      : backend(backend_for(device)), stream(queue) {
    if (is_device()) check_device(op, "the stream", stream.device, device);
  }

  [[nodiscard]] bool is_device() const { return runs_cuda_kernels(backend); }

  // On a device, this waits.
  template <class T>
  T read(const T* from) const {
    if (!is_device()) return *from;
    T value;
    read_from_device(backend, &value, from, sizeof value, stream);
    return value;
  }
};

// `count` integers, `stride` apart, for the host to check. From a device, they take one wait.
class HostIntegers {
 public:
  HostIntegers(const Target& target, const std::int32_t* first, std::int64_t count,
               std::int64_t stride = 1)
      : first_(first), stride_(stride) {
    if (!target.is_device() || count == 0) return;
    const std::int64_t lowest = smaller(0, (count - 1) * stride);
    copy_.resize(((count - 1) * std::abs(stride)) + 1);
    read_from_device(target.backend, copy_.data(), first + lowest,
                     std::ssize(copy_) * size_of(DType::int32), target.stream);
    first_ = copy_.data() - lowest;
  }
  HostIntegers(const HostIntegers&) = delete;
  HostIntegers& operator=(const HostIntegers&) = delete;
  ~HostIntegers() = default;

  std::int64_t operator[](std::int64_t i) const { return first_[i * stride_]; }

 private:
  std::vector<std::int32_t> copy_;
  const std::int32_t* first_;
  std::int64_t stride_;
};

}  // namespace pumice
