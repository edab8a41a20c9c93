// Makes a strided operand contiguous on CUDA.
#include "ops/norm/kernels.h"
#include "simt/simt.h"

namespace pumice::PUMICE_TARGET {
namespace {

__global__ void pack_elements(__grid_constant__ GridConstant<norm::Packing> packing) {
  const std::int64_t step = std::int64_t{gridDim.x} * blockDim.x;
  for (std::int64_t i = (blockIdx.x * blockDim.x) + threadIdx.x; i < packing.count; i += step) {
    const void* from = packing.from.at(packing.strides.offset(i));
    if (packing.from.dtype == DType::float32) {
      static_cast<float*>(packing.to)[i] = *static_cast<const float*>(from);
    } else {
      static_cast<std::uint16_t*>(packing.to)[i] = *static_cast<const std::uint16_t*>(from);
    }
  }
}

}  // namespace

void run_norm_packing(const norm::Packing& packing, Stream stream) {
  constexpr int threads = 256;
  const std::int64_t resident = std::int64_t{8} * multiprocessor_count(stream.device);
  launch("norm_packing", pack_elements,
         {.blocks = smaller(ceil_div(packing.count, threads), resident), .threads = threads},
         stream, packing);
}

}  // namespace pumice::PUMICE_TARGET
