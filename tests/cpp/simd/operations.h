// Test kernels that apply one SIMD operation to whole arrays.
#pragma once

#include <cstdint>

#include "core/dispatch.h"

namespace pumice {

enum class LaneOperation : std::uint8_t {
  // With a float result.
  divide,
  multiply_then_add,
  fma,
  sqrt,
  min,
  max,
  abs,
  with_sign_bit_of,
  select_less,
  broadcast_first,
  to_float,
  gather,
  // With an integer result.
  truncate,
  magnitude_bits,
  integer_min,
  integer_max,
  with_sign_of,
};

// Operands and results are 32-bit patterns, read as floats or integers as the operation has it.
// `gather` looks up a in b. `count` is a multiple of every vector width.
struct LaneCall {
  LaneOperation operation;
  bool by_vector;
  const float* a;
  const float* b;
  const float* c;
  float* result;
  int count;
};

enum class VectorOperation : std::uint8_t {
  lane_indices,
  reduce_sum,
  reduce_max,
  load_int8,
  load_uint8,
  store_int8,
  store_uint8,
  load_high_halves,
  store_high_halves,
  // The number of lanes below 100, and then those lanes.
  keep_below_100,
  // A matrix with a row for each lane, `column_stride` apart, and its first four columns.
  load_columns,
  store_columns,
};

constexpr int column_stride = 7;

struct TargetDescription {
  const char* name;
  int lanes;
};

PUMICE_DECLARE_KERNEL(TargetDescription describe_target())
PUMICE_DECLARE_KERNEL(void apply_to_lanes(const LaneCall& call))
// Once: to one vector, or to four for the byte stores.
PUMICE_DECLARE_KERNEL(void apply_to_vector(VectorOperation operation, const void* from, void* to))

}  // namespace pumice
