#include "operations.h"

#include "simd/generic.h"

#define PUMICE_QUOTE(text) #text
#define PUMICE_NAME_OF(macro) PUMICE_QUOTE(macro)

namespace pumice::PUMICE_TARGET {
namespace {

template <class F>
Int<F> integers(F x) {
  return as_signed(to_bits(x));
}

template <class I>
auto pattern(I x) {
  return from_bits(as_unsigned(x));
}

template <class F>
F evaluate(const LaneCall& call, F a, F b, F c) {
  switch (call.operation) {
    case LaneOperation::divide:
      return a / b;
    case LaneOperation::multiply_then_add:
      return (a * b) + c;
    case LaneOperation::fma:
      return fma(a, b, c);
    case LaneOperation::sqrt:
      return sqrt(a);
    case LaneOperation::min:
      return min(a, b);
    case LaneOperation::max:
      return max(a, b);
    case LaneOperation::abs:
      return abs(a);
    case LaneOperation::with_sign_bit_of:
      return with_sign_bit_of(abs(a), b);
    case LaneOperation::select_less:
      return select(a < b, c, a);
    case LaneOperation::broadcast_first:
      return broadcast<F>(call.a[0]);
    case LaneOperation::to_float:
      return to_float(integers(a));
    case LaneOperation::gather:
      return gather(call.b, integers(a));
    case LaneOperation::truncate:
      return pattern(truncate(a));
    case LaneOperation::magnitude_bits:
      return pattern(magnitude_bits(a));
    case LaneOperation::integer_min:
      return pattern(min(integers(a), integers(b)));
    case LaneOperation::integer_max:
      return pattern(max(integers(a), integers(b)));
    case LaneOperation::with_sign_of:
      return pattern(with_sign_of(integers(a), integers(b)));
  }
  __builtin_unreachable();
}

template <class Byte>
void narrow_four(const float* from, void* to) {
  Ints vectors[4];
  for (std::int64_t i = 0; i < 4; ++i) vectors[i] = integers(load(from + (i * lanes)));
  store_narrowed(static_cast<Byte*>(to), vectors);
}

}  // namespace

TargetDescription describe_target() { return {PUMICE_NAME_OF(PUMICE_TARGET), lanes}; }

void apply_to_lanes(const LaneCall& call) {
  for (int i = 0; i < call.count; i += call.by_vector ? lanes : 1) {
    if (call.by_vector) {
      store(call.result + i, evaluate(call, load(call.a + i), load(call.b + i), load(call.c + i)));
    } else {
      call.result[i] = evaluate(call, call.a[i], call.b[i], call.c[i]);
    }
  }
}

void apply_to_vector(VectorOperation operation, const void* from, void* to) {
  const auto* words = static_cast<const float*>(from);
  auto* result = static_cast<float*>(to);
  switch (operation) {
    case VectorOperation::lane_indices:
      store(result, from_bits(lane_indices()));
      break;
    case VectorOperation::reduce_sum:
      *result = reduce_sum(load(words));
      break;
    case VectorOperation::reduce_max:
      *static_cast<std::int32_t*>(to) = reduce_max(integers(load(words)));
      break;
    case VectorOperation::load_int8:
      store(result, pattern(load_widened(static_cast<const std::int8_t*>(from))));
      break;
    case VectorOperation::load_uint8:
      store(result, pattern(load_widened(static_cast<const std::uint8_t*>(from))));
      break;
    case VectorOperation::store_int8:
      narrow_four<std::int8_t>(words, to);
      break;
    case VectorOperation::store_uint8:
      narrow_four<std::uint8_t>(words, to);
      break;
    case VectorOperation::load_high_halves:
      store(result, from_bits(load_high_halves(static_cast<const std::uint16_t*>(from))));
      break;
    case VectorOperation::store_high_halves:
      store_high_halves(static_cast<std::uint16_t*>(to), to_bits(load(words)));
      break;
    case VectorOperation::keep_below_100: {
      auto* kept = static_cast<std::int32_t*>(to);
      *kept = store_lanes(kept + 1, integers(load(words)), lanes_below(to_bits(load(words)), 100));
      break;
    }
    case VectorOperation::load_columns: {
      Floats columns[4];
      load_columns(columns, words, column_stride);
      memcpy(result, columns, sizeof columns);
      break;
    }
    case VectorOperation::store_columns: {
      Floats columns[4];
      memcpy(columns, words, sizeof columns);
      store_columns(result, column_stride, columns);
      break;
    }
  }
}

}  // namespace pumice::PUMICE_TARGET
