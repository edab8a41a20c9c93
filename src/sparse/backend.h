// The sparse operators have CPU kernels only.
#pragma once

#include <string>
#include <string_view>

#include "core/dispatch.h"
#include "pumice/error.h"

namespace pumice {

inline Backend sparse_backend(std::string_view op, Device device) {
  if (device.kind == Device::Kind::cpu && !runs_cuda_kernels(cpu_backend())) return cpu_backend();
  throw BackendError(std::string(op) + ": sparse operators have no CUDA kernels; " +
                     (device.kind == Device::Kind::cpu ? "choose a back end other than simt"
                                                       : "move the tensors to the CPU"));
}

}  // namespace pumice
