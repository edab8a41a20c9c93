// Memory for probes. On a card they run on a side stream, on the last device.
#pragma once

#include "probes.h"
#include "pumice/error.h"
#include "simt/simt.h"

namespace pumice::PUMICE_TARGET {

using test::Words;

#ifdef __CUDACC__
inline void require(cudaError_t status) {
  if (status != cudaSuccess) throw BackendError(cudaGetErrorString(status));
}

inline Stream probe_stream() {
  static const Stream stream = [] {
    int count = 0;
    require(cudaGetDeviceCount(&count));
    require(cudaSetDevice(count - 1));
    cudaStream_t handle = nullptr;
    require(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking));
    return Stream{.device = {.kind = Device::Kind::cuda, .index = count - 1}, .handle = handle};
  }();
  return stream;
}

class DeviceWords {
 public:
  explicit DeviceWords(const Words& words) : count_(words.size()) {
    require(cudaMalloc(&data_, count_ * 4));
    require(cudaMemcpyAsync(data_, words.data(), count_ * 4, cudaMemcpyHostToDevice, stream_));
    require(cudaStreamSynchronize(stream_));
  }
  DeviceWords(const DeviceWords&) = delete;
  ~DeviceWords() { cudaFree(data_); }

  void* data() { return data_; }
  Words read() const {
    Words words(count_);
    require(cudaMemcpyAsync(words.data(), data_, count_ * 4, cudaMemcpyDeviceToHost, stream_));
    require(cudaStreamSynchronize(stream_));
    return words;
  }

 private:
  cudaStream_t stream_ = static_cast<cudaStream_t>(probe_stream().handle);
  std::size_t count_;
  void* data_ = nullptr;
};
#else
inline Stream probe_stream() { return {}; }

class DeviceWords {
 public:
  explicit DeviceWords(Words words) : words_(std::move(words)) {}
  void* data() { return words_.data(); }
  [[nodiscard]] Words read() const { return words_; }

 private:
  Words words_;
};
#endif

inline Words unwritten_words(std::size_t count) {
  Words words(count, 0xDEADBEEFU);
  return words;
}

// Launches `kernel(input, output)` and returns the output.
template <class In, class Out>
Words run_probe(void (*kernel)(const In*, Out*), const LaunchShape& shape, const Words& input,
                std::size_t output_count) {
  DeviceWords from(input);
  DeviceWords to(unwritten_words(output_count * sizeof(Out) / 4));
  launch("probe", kernel, shape, probe_stream(), static_cast<const In*>(from.data()),
         static_cast<Out*>(to.data()));
  return to.read();
}

}  // namespace pumice::PUMICE_TARGET
