// Maps an element's row-major position to its place in strided memory.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "pumice/tensor.h"

namespace pumice {

// Dimensions are merged where possible and listed innermost first. Rank 0 means contiguous.
struct Strides {
  int rank = 0;
  std::int64_t sizes[TensorView::max_rank]{};
  std::int64_t steps[TensorView::max_rank]{};

  [[nodiscard]] PUMICE_INLINE std::int64_t offset(std::int64_t position) const {
    if (rank == 0) return position;
    std::int64_t result = 0;
    for (int d = 0; d + 1 < rank; ++d) {
      const std::int64_t outer = position / sizes[d];
      result += (position - (outer * sizes[d])) * steps[d];
      position = outer;
    }
    return result + (position * steps[rank - 1]);
  }
};

Strides strides_of(const TensorView& view);

// Copy `count` elements of `element_size` bytes (1, 2 or 4), from row-major `position` on.
void gather_strided(void* packed, const void* strided, const Strides& strides, int element_size,
                    std::int64_t position, std::int64_t count);
void scatter_strided(void* strided, const void* packed, const Strides& strides, int element_size,
                     std::int64_t position, std::int64_t count);

// False only if every element certainly has its own address.
bool may_overlap_itself(const TensorView& view);

// The addresses [begin, end) between a view's lowest and highest element.
struct ByteRange {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;

  [[nodiscard]] bool overlaps(ByteRange other) const {
    return begin < other.end && other.begin < end;
  }
};
ByteRange byte_range(const TensorView& view);

}  // namespace pumice
