// What the tests of pooling, voxelization and dense conversion share.
#pragma once

#include <cmath>
#include <random>
#include <vector>

#include "pumice/sparse_ops.h"
#include "sparse/ranges.h"

namespace pumice::test {

using Integers = std::vector<std::int32_t>;
using Floats = std::vector<float>;

inline Buffer buffer(Integers& values) { return {values.data(), std::ssize(values), DType::int32}; }
inline Buffer buffer(Floats& values) { return {values.data(), std::ssize(values), DType::float32}; }

inline TensorView matrix(const Buffer& buffer, std::int64_t columns) {
  return TensorView::contiguous(buffer.data, buffer.dtype, {buffer.count / columns, columns});
}
inline TensorView vector(Integers& values) {
  return TensorView::contiguous(values.data(), DType::int32, {std::ssize(values)});
}

// Small whole numbers, whose sums are exact in any order and whose maxima tie.
inline Floats whole_numbers(std::int64_t count) {
  std::mt19937 random(1);
  Floats values(count);
  for (float& value : values) value = static_cast<float>(random() % 41) - 30;
  return values;
}

struct Pooled {
  Floats output;
  Floats grad_input;
};

inline Pooled pooled(Reduction reduction, Floats input, Integers group_of, std::int64_t groups,
                     std::int64_t channels) {
  Integers members(group_of.size());
  Integers spans(2 * groups);
  group_rows("test", vector(group_of), buffer(members), buffer(spans));
  Pooled result{Floats(groups * channels, NAN), Floats(input.size(), NAN)};
  Integers record(reduction == Reduction::max ? groups * channels : groups);
  pool_rows("test", {reduction,
                     matrix(buffer(input), channels),
                     {vector(members), matrix(buffer(spans), 2)},
                     buffer(result.output),
                     buffer(record)});
  Floats ones(groups * channels, 1);
  pool_rows_backward("test", {reduction,
                              matrix(buffer(ones), channels),
                              {matrix(buffer(group_of), 1)},
                              buffer(record),
                              buffer(input),
                              buffer(result.output),
                              buffer(result.grad_input)});
  return result;
}

// More than one task's worth.
constexpr int many = range_length + 100;

}  // namespace pumice::test
