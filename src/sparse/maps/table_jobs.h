// What the CPU's kernels of neighbour tables are given. Arguments are checked.
#pragma once

#include "core/dispatch.h"
#include "pumice/sparse.h"

namespace pumice {

// The most columns of one task.
constexpr std::int64_t link_tile_length = 512;

struct LinkJob {
  const SparseSites& coarse;
  const SparseSites& fine;
  const SparseWindow& window;
  std::int64_t taps;
  bool submanifold;
  std::int32_t* table;
};

PUMICE_DECLARE_KERNEL(void link_columns(const LinkJob& job, std::int64_t begin, std::int64_t end))
// Fills the `rows` entries of `reverse` from one line of a table.
PUMICE_DECLARE_KERNEL(void reverse_line(const SparseTable& table, std::int64_t line,
                                        std::int32_t* reverse, std::int64_t rows))

}  // namespace pumice
