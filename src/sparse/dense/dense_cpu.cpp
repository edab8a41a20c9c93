// Finds the cells of a dense tensor that are not all zero. It works on the elements' bits, in loops
// that the compiler vectorizes.
#include <cstring>

#include "sparse/row_kernels.h"

namespace pumice::PUMICE_TARGET {
namespace {

constexpr std::int64_t block = 1024;

template <class Bits>
PUMICE_INLINE Bits bits_at(const void* first, std::int64_t at) {
  Bits bits;
  memcpy(&bits, static_cast<const Bits*>(first) + at, sizeof bits);
  return bits;
}

template <class Bits>
void mark(const void* first, bool has_sign_bit, std::int64_t cells, std::int64_t channels,
          std::int64_t channel_stride, std::uint8_t* active) {
  // A float's negative zero is zero.
  const Bits significant = static_cast<Bits>(~Bits{0}) >> (has_sign_bit ? 1 : 0);
  if (channel_stride == 1) {
    for (std::int64_t cell = 0; cell < cells; ++cell) {
      Bits any = 0;
      for (std::int64_t c = 0; c < channels; ++c) any |= bits_at<Bits>(first, cell * channels + c);
      active[cell] = (any & significant) != 0 ? 1 : 0;
    }
    return;
  }
  for (std::int64_t begin = 0; begin < cells; begin += block) {
    const std::int64_t count = smaller(block, cells - begin);
    Bits any[block] = {};
    for (std::int64_t c = 0; c < channels; ++c) {
      const std::int64_t plane = (c * channel_stride) + begin;
      for (std::int64_t i = 0; i < count; ++i) any[i] |= bits_at<Bits>(first, plane + i);
    }
    for (std::int64_t i = 0; i < count; ++i)
      active[begin + i] = (any[i] & significant) != 0 ? 1 : 0;
  }
}

}  // namespace

void mark_active(const void* first, DType dtype, std::int64_t cells, std::int64_t channels,
                 std::int64_t channel_stride, std::uint8_t* active) {
  auto* run = mark<std::uint8_t>;
  if (dtype == DType::bfloat16 || dtype == DType::float16) run = mark<std::uint16_t>;
  if (dtype == DType::float32 || dtype == DType::int32) run = mark<std::uint32_t>;
  if (dtype == DType::float64 || dtype == DType::int64) run = mark<std::uint64_t>;
  const bool is_float = dtype == DType::bfloat16 || dtype == DType::float16 ||
                        dtype == DType::float32 || dtype == DType::float64;
  run(first, is_float, cells, channels, channel_stride, active);
}

}  // namespace pumice::PUMICE_TARGET
