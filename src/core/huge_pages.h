#pragma once

#include <cstdint>

namespace pumice {

// Call before first writing a large CPU output: page faults, not arithmetic, dominate filling
// fresh memory. It is only a hint, and does nothing for small ranges or outside Linux.
void advise_huge_pages(void* data, std::int64_t bytes);

}  // namespace pumice
