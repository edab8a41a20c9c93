// Parallel loops over rows, for the code that builds maps.
#pragma once

#include <cstdint>

#include "core/parallel.h"
#include "core/portable.h"

namespace pumice {

// Some tens of microseconds of light work.
constexpr std::int64_t range_length = 8192;

// Calls `body(begin, end)` on ranges that start at multiples of `length`.
template <class Body>
void parallel_ranges(std::int64_t count, const Body& body, std::int64_t length = range_length) {
  parallel_tasks(ceil_div(count, length), [&](std::int64_t range) {
    body(range * length, smaller(count, (range + 1) * length));
  });
}

}  // namespace pumice
