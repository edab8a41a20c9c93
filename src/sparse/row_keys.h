// Rows, each with the number of the cell or the group that it lies in.
#pragma once

#include <algorithm>
#include <memory>

#include "sparse/maps/radix_sort.h"

namespace pumice {

class RowKeys {
 public:
  explicit RowKeys(std::int64_t count)
      : count_(count),
        keys_(std::make_unique_for_overwrite<std::int64_t[]>(count)),
        rows_(std::make_unique_for_overwrite<std::int32_t[]>(count)) {}

  void set(std::int64_t row, std::int64_t key) {
    keys_[row] = key;
    rows_[row] = static_cast<std::int32_t>(row);
  }
  [[nodiscard]] std::int64_t key(std::int64_t place) const { return keys_[place]; }
  [[nodiscard]] std::int32_t row(std::int64_t place) const { return rows_[place]; }

  // By key, and then by row.
  void sort(std::int64_t largest_key) {
    if (std::is_sorted(keys_.get(), keys_.get() + count_)) return;
    const RowKeys spare(count_);
    radix_sort({.keys = keys_.get(), .rows = rows_.get()},
               {.keys = spare.keys_.get(), .rows = spare.rows_.get()}, count_, largest_key);
  }

  // Once sorted: how many keys are less than `key`.
  [[nodiscard]] std::int64_t place_of(std::int64_t key) const {
    return std::lower_bound(keys_.get(), keys_.get() + count_, key) - keys_.get();
  }

 private:
  std::int64_t count_;
  std::unique_ptr<std::int64_t[]> keys_;
  std::unique_ptr<std::int32_t[]> rows_;
};

}  // namespace pumice
