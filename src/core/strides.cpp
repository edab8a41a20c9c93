#include "core/strides.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

namespace pumice {
namespace {

// Calls visit(index, offset) for `count` elements, dividing only to find the first.
template <class Visit>
void walk(const Strides& strides, std::int64_t position, std::int64_t count, Visit visit) {
  std::array<std::int64_t, TensorView::max_rank> digits{};
  std::int64_t offset = strides.offset(position);
  for (int d = 0; d < strides.rank; ++d) {
    digits[d] = position % strides.sizes[d];
    position /= strides.sizes[d];
  }
  const std::int64_t step = strides.steps[0];
  for (std::int64_t done = 0; done < count;) {
    const std::int64_t run = std::min(count - done, strides.sizes[0] - digits[0]);
    for (std::int64_t i = 0; i < run; ++i) visit(done + i, offset + (i * step));
    done += run;
    offset -= digits[0] * step;
    digits[0] = 0;
    for (int d = 1; d < strides.rank; ++d) {
      offset += strides.steps[d];
      if (++digits[d] < strides.sizes[d]) break;
      offset -= digits[d] * strides.steps[d];
      digits[d] = 0;
    }
  }
}

enum class Direction : std::uint8_t { gather, scatter };

template <Direction direction, int size>
void copy_elements(char* to, const char* from, const Strides& strides, std::int64_t position,
                   std::int64_t count) {
  constexpr bool gathers = direction == Direction::gather;
  if (strides.rank == 0) {
    std::memcpy(gathers ? to : to + (position * size), gathers ? from + (position * size) : from,
                count * size);
    return;
  }
  walk(strides, position, count, [=](std::int64_t index, std::int64_t offset) {
    std::memcpy(to + ((gathers ? index : offset) * size),
                from + ((gathers ? offset : index) * size), size);
  });
}

template <Direction direction>
void copy_elements(void* to, const void* from, const Strides& strides, int element_size,
                   std::int64_t position, std::int64_t count) {
  if (count == 0) return;  // An empty tensor's data may be null, which memcpy forbids.
  auto copy = element_size == 2 ? copy_elements<direction, 2> : copy_elements<direction, 4>;
  if (element_size == 1) copy = copy_elements<direction, 1>;
  copy(static_cast<char*>(to), static_cast<const char*>(from), strides, position, count);
}

}  // namespace

Strides strides_of(const TensorView& view) {
  Strides strides;
  if (view.is_contiguous()) return strides;
  for (int d = view.rank - 1; d >= 0; --d) {
    if (view.sizes[d] == 1) continue;
    const int last = strides.rank - 1;
    if (last >= 0 && view.strides[d] == strides.sizes[last] * strides.steps[last]) {
      strides.sizes[last] *= view.sizes[d];
    } else {
      strides.sizes[strides.rank] = view.sizes[d];
      strides.steps[strides.rank++] = view.strides[d];
    }
  }
  return strides;
}

void gather_strided(void* packed, const void* strided, const Strides& strides, int element_size,
                    std::int64_t position, std::int64_t count) {
  copy_elements<Direction::gather>(packed, strided, strides, element_size, position, count);
}

void scatter_strided(void* strided, const void* packed, const Strides& strides, int element_size,
                     std::int64_t position, std::int64_t count) {
  copy_elements<Direction::scatter>(strided, packed, strides, element_size, position, count);
}

bool may_overlap_itself(const TensorView& view) {
  if (view.is_contiguous()) return false;
  const Strides strides = strides_of(view);
  // Each dimension must step over everything that the finer ones span.
  for (int d = 0; d < strides.rank; ++d) {
    const std::int64_t step = std::abs(strides.steps[d]);
    std::int64_t finer_span = 0;
    for (int other = 0; other < strides.rank; ++other) {
      const std::int64_t other_step = std::abs(strides.steps[other]);
      if (other != d && other_step <= step) finer_span += (strides.sizes[other] - 1) * other_step;
    }
    if (step <= finer_span) return true;
  }
  return false;
}

ByteRange byte_range(const TensorView& view) {
  if (view.count() == 0) return {};
  const auto base = reinterpret_cast<std::uintptr_t>(view.data);
  ByteRange range{.begin = base, .end = base + size_of(view.dtype)};
  for (int d = 0; d < view.rank; ++d) {
    const std::int64_t reach = (view.sizes[d] - 1) * view.strides[d] * size_of(view.dtype);
    (reach < 0 ? range.begin : range.end) += reach;
  }
  return range;
}

}  // namespace pumice
