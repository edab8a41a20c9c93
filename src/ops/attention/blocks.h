// What both passes do with a block of queries and a block of keys.
//
// Scores are held as [keys, queries], with a query in each lane. The softmax then needs no sum
// across lanes, and keys and values are multiplied as they lie: only the queries are transposed.
#pragma once

#include "gemm/convert.h"
#include "gemm/small.h"
#include "ops/attention/kernels.h"
#include "simd/math.h"

namespace pumice::PUMICE_TARGET {

constexpr std::int64_t query_block = 64;
constexpr std::int64_t key_block = 96;

// Consecutive rows of one head.
struct HeadRows {
  std::int64_t batch, head, first, count;

  [[nodiscard]] PUMICE_INLINE std::int64_t end() const { return first + count; }
};

// Cuts a thread's scratch memory into matrices. Without memory, it only counts floats.
class Matrices {
 public:
  PUMICE_INLINE explicit Matrices(float* memory) : memory_(memory) {}

  PUMICE_INLINE Matrix take(std::int64_t rows, std::int64_t columns) {
    const Matrix matrix{memory_ == nullptr ? nullptr : memory_ + taken_, padded(columns)};
    taken_ += rows * matrix.stride;
    return matrix;
  }
  [[nodiscard]] PUMICE_INLINE std::int64_t taken() const { return taken_; }

  static PUMICE_INLINE std::int64_t padded(std::int64_t columns) { return round_up(columns, 16); }

 private:
  float* memory_;
  std::int64_t taken_ = 0;
};

// Zeros fill up each row.
void read_rows(Matrix to, const attention::Heads& from, HeadRows rows);
// Reads queries or their like, times `factor`, as rows and as columns. Zeros fill up the last
// vector of them.
void read_both_ways(Matrix as_rows, Matrix as_columns, const attention::Heads& from, HeadRows rows,
                    float factor);
void write_rows(const attention::Heads& to, HeadRows rows, Matrix from);
// Writes each column, times its factor, as a row. It passes through `stage`.
void write_columns(const attention::Heads& to, HeadRows rows, Matrix from, const float* factors,
                   Matrix stage);

// Calls `visit(keys)` for each block of the keys that some of these queries may see.
template <class Visit>
PUMICE_INLINE void for_each_key_block(const attention::Forward& job, HeadRows queries,
                                      const Visit& visit) {
  const std::int64_t end = smaller(queries.end() + job.ahead, job.keys);
  const std::int64_t start = queries.first > job.behind ? queries.first - job.behind : 0;
  for (std::int64_t first = start; first < end; first += key_block) {
    visit(
        HeadRows{queries.batch, queries.head / job.group, first, smaller(end - first, key_block)});
  }
}

// The scores of a pair of blocks, with minus infinity where a key is hidden.
struct Scores {
  Matrix keys, mask_rows, mask, values;

  PUMICE_INLINE Scores(const attention::Forward& job, Matrices& memory)
      : keys(memory.take(key_block, job.key.width)),
        mask_rows(memory.take(lanes, key_block)),
        mask(memory.take(key_block, query_block)),
        values(memory.take(key_block, query_block)) {}

  // Returns false, and computes nothing, if the mask hides every key.
  [[nodiscard]] bool compute(const attention::Forward& job, HeadRows query_rows, HeadRows key_rows,
                             Matrix scaled_queries) const;
};

// Which weights a vector of queries drops. pumice/nn/_attention_formula.py repeats the hash.
class Dropout {
 public:
  PUMICE_INLINE Dropout(const attention::Forward& job, HeadRows queries, std::int64_t column)
      : below_(static_cast<std::int32_t>(job.drop_below)), kept_(job.kept_factor) {
    const auto head = static_cast<std::uint32_t>((queries.batch * job.heads) + queries.head);
    const auto first = static_cast<std::uint32_t>(queries.first + column);
    query_bits_ = mix(mix(head ^ static_cast<std::uint32_t>(job.seed)) + first + lane_indices());
    key_seed_ = mix(head ^ static_cast<std::uint32_t>(job.seed >> 32));
  }

  // What the weights of one key are multiplied by.
  [[nodiscard]] PUMICE_INLINE Floats factors(std::int64_t key) const {
    const UInts bits = mix(query_bits_ + mix(key_seed_ + static_cast<std::uint32_t>(key)));
    return select(as_signed(bits >> 8) < below_, Floats{}, broadcast<Floats>(kept_));
  }

 private:
  template <class U>
  static PUMICE_INLINE U mix(U x) {
    x = (x ^ (x >> 16)) * 0x21F0AAADU;
    x = (x ^ (x >> 15)) * 0x735A2D97U;
    return x ^ (x >> 15);
  }

  std::int32_t below_;
  float kept_;
  UInts query_bits_;
  std::uint32_t key_seed_;
};

PUMICE_INLINE float* statistics_of(const attention::Forward& job, HeadRows queries) {
  return job.statistics +
         (2 * ((((queries.batch * job.heads) + queries.head) * job.queries) + queries.first));
}

}  // namespace pumice::PUMICE_TARGET
