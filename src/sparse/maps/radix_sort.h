// A stable sort of 64-bit keys on all threads, in time linear in their number.
#pragma once

#include <cstdint>

namespace pumice {

struct KeyedRows {
  std::int64_t* keys = nullptr;
  std::int32_t* rows = nullptr;  // optional; each moves with its key
};

// Keys lie in [0, largest]. `spare` has the same size as `items`, and is overwritten.
void radix_sort(KeyedRows items, KeyedRows spare, std::int64_t count, std::int64_t largest);

}  // namespace pumice
