// ldmatrix and mma.sync, which a whole warp calls together.
//
// A word is 32 bits: one tf32, or two 16-bit values with the lower index in the lower half. Every
// format then has the same layout, in which lane 4g + t holds:
//
//   A, 16 rows of 8 words       words[i]  = row g + 8 (i % 2), word t + 4 (i / 2)
//   B, 8 columns of 8 words     words[i]  = column g, word t + 4 i
//   the 16 x 8 accumulator      values[i] = row g + 8 (i / 2), column 2 t + i % 2
#pragma once

#include "simd/half.h"
#include "simt/memory.h"

namespace pumice::PUMICE_TARGET {

template <int count>
struct Fragment {
  std::uint32_t words[count];
};

struct Accumulator {
  float values[4];
};

PUMICE_DEVICE_INLINE int accumulator_row(int i) { return (lane_index() / 4) + (8 * (i / 2)); }
PUMICE_DEVICE_INLINE int accumulator_column(int i) { return (2 * (lane_index() % 4)) + (i % 2); }

enum class Transpose : std::uint8_t { no, yes };

#ifndef __CUDACC__
namespace executor {

// Each lane reads its own row before it waits, so a missing barrier before the load shows.
template <int count, Transpose transpose>
Fragment<count> load_matrices(const void* row, CallSite site) {
  Pack<std::uint16_t, 8> own{};
  if (lane_index() < 8 * count) {
    check_shared_access(row, sizeof own, site);
    memcpy(&own, row, sizeof own);
  }
  const auto* rows = exchange(own, site);
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  Fragment<count> fragment{};
  for (int matrix = 0; matrix < count; ++matrix) {
    for (int half = 0; half < 2; ++half) {
      const int along = (2 * t) + half;
      const std::uint32_t value = transpose == Transpose::yes
                                      ? rows[(8 * matrix) + along].values[g]
                                      : rows[(8 * matrix) + g].values[along];
      fragment.words[matrix] |= value << (16 * half);
    }
  }
  return fragment;
}

template <DType dtype>
double dot_of_words(std::uint32_t a, std::uint32_t b) {
  const auto product = [](float x, float y) { return static_cast<double>(x) * y; };
  if constexpr (dtype == DType::float32) {
    return product(from_bits(a & 0xFFFFE000U), from_bits(b & 0xFFFFE000U));
  } else if constexpr (dtype == DType::bfloat16) {
    return product(from_bits(a << 16), from_bits(b << 16)) +
           product(from_bits(a & 0xFFFF0000U), from_bits(b & 0xFFFF0000U));
  } else {
    return product(float_from_half(a & 0xFFFFU), float_from_half(b & 0xFFFFU)) +
           product(float_from_half(a >> 16), float_from_half(b >> 16));
  }
}

template <DType dtype>
void multiply_accumulate(Accumulator& sums, Fragment<4> a, Fragment<2> b, CallSite site) {
  struct Operands {
    Fragment<4> a;
    Fragment<2> b;
  };
  const Operands* lanes = exchange(Operands{.a = a, .b = b}, site);
  for (int i = 0; i < 4; ++i) {
    const int row = accumulator_row(i);
    const int column = accumulator_column(i);
    double sum = sums.values[i];
    for (int word = 0; word < 8; ++word) {
      sum += dot_of_words<dtype>(
          lanes[(4 * (row % 8)) + (word % 4)].a.words[(row / 8) + (2 * (word / 4))],
          lanes[(4 * column) + (word % 4)].b.words[word / 4]);
    }
    sums.values[i] = static_cast<float>(sum);
  }
}

}  // namespace executor
#endif

// Loads 1, 2 or 4 matrices of 8 x 8 16-bit values from shared memory. Lane 8m + r gives the address
// of row r of matrix m, a multiple of 16 bytes. In words[m], lane 4g + t gets word t of row g, or
// of column g when transposing.
template <int count, Transpose transpose = Transpose::no>
PUMICE_DEVICE_INLINE Fragment<count> load_matrices(
    const void* row, [[maybe_unused]] CallSite site = CallSite::here()) {
  static_assert(count == 1 || count == 2 || count == 4);
#ifdef __CUDACC__
#define PUMICE_LDMATRIX(form, operands, ...)                                     \
  if constexpr (transpose == Transpose::yes) {                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8" form ".trans.shared.b16 " operands \
                 : __VA_ARGS__                                                   \
                 : "r"(shared_address(row))                                      \
                 : "memory");                                                    \
  } else {                                                                       \
    asm volatile("ldmatrix.sync.aligned.m8n8" form ".shared.b16 " operands       \
                 : __VA_ARGS__                                                   \
                 : "r"(shared_address(row))                                      \
                 : "memory");                                                    \
  }
  Fragment<count> fragment;
  std::uint32_t* words = fragment.words;
  if constexpr (count == 1) {
    PUMICE_LDMATRIX(".x1", "{%0}, [%1];", "=r"(words[0]))
  } else if constexpr (count == 2) {
    PUMICE_LDMATRIX(".x2", "{%0, %1}, [%2];", "=r"(words[0]), "=r"(words[1]))
  } else {
    PUMICE_LDMATRIX(".x4", "{%0, %1, %2, %3}, [%4];", "=r"(words[0]), "=r"(words[1]),
                    "=r"(words[2]), "=r"(words[3]))
  }
  return fragment;
#undef PUMICE_LDMATRIX
#else
  return executor::load_matrices<count, transpose>(row, site);
#endif
}

// sums += A B, as m16n8k16 for float16 and bfloat16, and as m16n8k8 for float32. That is tf32,
// which ignores the 13 lowest bits of each operand: round them off first, or the sums are biased.
// A card's sums may differ in their last bits from the executor's, which are rounded once.
template <DType dtype>
PUMICE_DEVICE_INLINE void multiply_accumulate(Accumulator& sums, Fragment<4> a, Fragment<2> b,
                                              [[maybe_unused]] CallSite site = CallSite::here()) {
  static_assert(dtype == DType::float32 || dtype == DType::bfloat16 || dtype == DType::float16);
#ifdef __CUDACC__
#define PUMICE_MMA(shape, type)                                                                \
  asm volatile(                                                                                \
      "mma.sync.aligned." shape ".row.col.f32." type "." type                                  \
      ".f32 "                                                                                  \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                        \
      : "+f"(sums.values[0]), "+f"(sums.values[1]), "+f"(sums.values[2]), "+f"(sums.values[3]) \
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b.words[0]),   \
        "r"(b.words[1]))
  if constexpr (dtype == DType::float32) {
    PUMICE_MMA("m16n8k8", "tf32");
  } else if constexpr (dtype == DType::bfloat16) {
    PUMICE_MMA("m16n8k16", "bf16");
  } else {
    PUMICE_MMA("m16n8k16", "f16");
  }
#undef PUMICE_MMA
#else
  executor::multiply_accumulate<dtype>(sums, a, b, site);
#endif
}

}  // namespace pumice::PUMICE_TARGET
