#include "optim/engine/tile_cuda.h"

namespace pumice::PUMICE_TARGET {
namespace {

template <int capacity>
struct Parcel {
  std::uint64_t words[capacity];
};

template <int capacity>
__global__ void unpack_parcel(std::uint64_t* to, int count,
                              __grid_constant__ GridConstant<Parcel<capacity>> parcel) {
  const int word = static_cast<int>((blockIdx.x * blockDim.x) + threadIdx.x);
  if (word < count) to[word] = parcel.words[word];
}

template <int capacity>
void send(std::uint64_t* to, const std::uint64_t* from, int count, Stream stream) {
  Parcel<capacity> parcel{};
  memcpy(parcel.words, from, count * sizeof *from);
  // Lanes that read different parameter words take turns, so the work is spread thin.
  launch("upload", unpack_parcel<capacity>,
         {.blocks = ceil_div(count, warp_size), .threads = warp_size}, stream, to, count, parcel);
}

}  // namespace

void upload(void* device, const void* host, std::int64_t bytes, Stream stream) {
  // A launch costs by the size of its parameters, used or not.
  constexpr int small = 256;
  constexpr int large = 4000;
  auto* to = static_cast<std::uint64_t*>(device);
  const auto* from = static_cast<const std::uint64_t*>(host);
  const std::int64_t words = bytes / std::int64_t{sizeof *from};
  for (std::int64_t done = 0; done < words; done += large) {
    const int count = static_cast<int>(smaller(large, words - done));
    (count <= small ? send<small> : send<large>)(to + done, from + done, count, stream);
  }
}

}  // namespace pumice::PUMICE_TARGET
