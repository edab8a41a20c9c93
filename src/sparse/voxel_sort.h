// Orders rows by the cell, or the group, that they lie in.
#pragma once

#include <cstdint>
#include <memory>

#include "core/parallel.h"
#include "core/portable.h"

namespace pumice {

struct KeyedRow {
  std::int64_t key;
  std::int32_t row;
};

using KeyedRows = std::unique_ptr<KeyedRow[]>;

// A stable radix sort on all threads, of keys from 0 to `greatest_key`.
void sort_by_key(KeyedRows& rows, std::int64_t count, std::int64_t greatest_key);

// Calls `body(begin, end)` on runs of `grain` that cover [0, count).
template <class Body>
void parallel_runs(std::int64_t count, std::int64_t grain, const Body& body) {
  parallel_tasks(ceil_div(count, grain), [&](std::int64_t task) {
    body(task * grain, smaller(count, (task + 1) * grain));
  });
}

}  // namespace pumice
