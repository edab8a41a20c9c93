// Work that kernels report as they do it on the executor, for tests of what a benchmark counts.
#pragma once

#include <cstdint>

namespace pumice::simt::executor {

inline std::int64_t multiplications = 0;

}  // namespace pumice::simt::executor
