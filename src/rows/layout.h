// The cases for which the CUDA kernels are compiled. Parameters' dtypes are branches in all of
// them.
#pragma once

#include <initializer_list>

#include "rows/operand.h"
#include "simt/language.h"

namespace pumice::PUMICE_TARGET {

// The last three name the dtype of every operand that has rows, and move 16 bytes at a time.
enum class Layout : std::uint8_t { unaligned, mixed, float32, bfloat16, float16 };

// The elements that one access moves.
PUMICE_INLINE constexpr int pack_of(Layout layout) {
  if (layout == Layout::unaligned) return 1;
  return layout == Layout::mixed || layout == Layout::float32 ? 4 : 8;
}

// The elements that a thread holds. Single ones cost more registers for their addresses.
PUMICE_INLINE constexpr int held_with(int pack) { return pack == 1 ? 8 : 16; }

// The first of the `streamed` operands must be present.
inline Layout choose_layout(std::int64_t width, std::initializer_list<rows::Operand> streamed,
                            std::initializer_list<rows::Operand> parameters) {
  const DType dtype = streamed.begin()->dtype;
  bool alike = true;
  std::uintptr_t addresses = 0;
  for (const rows::Operand& operand : streamed) {
    alike = alike && (operand.data == nullptr || operand.dtype == dtype);
    addresses |= reinterpret_cast<std::uintptr_t>(operand.data);
  }
  for (const rows::Operand& operand : parameters) {
    addresses |= reinterpret_cast<std::uintptr_t>(operand.data);
  }
  if (width % 4 != 0 || addresses % 16 != 0) return Layout::unaligned;
  if (alike && dtype == DType::float32) return Layout::float32;
  if (!alike || width % 8 != 0) return Layout::mixed;
  return dtype == DType::bfloat16 ? Layout::bfloat16 : Layout::float16;
}

// Tells the compiler the dtypes that the layout implies, which removes the branches on them.
template <Layout layout, class... Operands>
PUMICE_DEVICE_INLINE void fix_dtypes([[maybe_unused]] Operands&... streamed) {
  if constexpr (layout == Layout::float32) ((streamed.dtype = DType::float32), ...);
  if constexpr (layout == Layout::bfloat16) ((streamed.dtype = DType::bfloat16), ...);
  if constexpr (layout == Layout::float16) ((streamed.dtype = DType::float16), ...);
}

// Returns `Family<layout>::kernel(wide)`.
template <template <Layout> class Family>
auto kernel_for(Layout layout, bool wide) {
  if (layout == Layout::unaligned) return Family<Layout::unaligned>::kernel(wide);
  if (layout == Layout::mixed) return Family<Layout::mixed>::kernel(wide);
  if (layout == Layout::float32) return Family<Layout::float32>::kernel(wide);
  if (layout == Layout::bfloat16) return Family<Layout::bfloat16>::kernel(wide);
  return Family<Layout::float16>::kernel(wide);
}

}  // namespace pumice::PUMICE_TARGET
