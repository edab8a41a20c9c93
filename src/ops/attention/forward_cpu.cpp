// The forward pass. A task takes a block of queries through its keys, with a running softmax.
#include "core/parallel.h"
#include "ops/attention/blocks.h"

namespace pumice::PUMICE_TARGET {
namespace {

using attention::Forward;

class QueryTask {
 public:
  QueryTask(const Forward& job, float* scratch)
      : job_(job),
        memory_(scratch),
        scores_(job, memory_),
        query_rows_(memory_.take(query_block, job.query.width)),
        query_columns_(memory_.take(query_rows_.stride, query_block)),
        values_(memory_.take(key_block, job.value.width)),
        output_columns_(memory_.take(values_.stride, query_block)) {}

  [[nodiscard]] std::int64_t floats() const { return memory_.taken(); }

  void run(HeadRows queries) {
    read_both_ways(query_rows_, query_columns_, job_.query, queries, job_.scale);
    memset(output_columns_.data, 0, values_.stride * query_block * sizeof(float));
    for (std::int64_t i = 0; i < query_block; ++i) {
      largest_[i] = lowest;
      sums_[i] = 0;
    }
    for_each_key_block(job_, queries, [&](HeadRows keys) {
      if (!scores_.compute(job_, queries, keys, query_columns_)) return;
      for (std::int64_t column = 0; column < queries.count; column += lanes) {
        weigh(column, keys.count);
        drop(queries, column, keys);
      }
      read_rows(values_, job_.value, keys);
      multiply_small({.output = output_columns_,
                      .left = values_,
                      .right = scores_.values,
                      .rows = job_.value.width,
                      .columns = queries.count,
                      .depth = keys.count,
                      .left_is_transposed = true,
                      .accumulate = true});
    });
    float* statistics = statistics_of(job_, queries);
    for (std::int64_t i = 0; i < queries.count; ++i) {
      sums_[i] = sums_[i] == 0 ? 0 : 1 / sums_[i];
      statistics[2 * i] = largest_[i];
      statistics[(2 * i) + 1] = sums_[i];
    }
    write_columns(job_.output, queries, output_columns_, sums_, values_);
  }

 private:
  // Finite, so that a hidden score less the largest is minus infinity and not NaN.
  static constexpr float lowest = -__FLT_MAX__;

  // Turns a vector of queries' scores into weights, and brings the earlier sums to their scale.
  PUMICE_INLINE void weigh(std::int64_t column, std::int64_t keys) {
    float* const scores = scores_.values.data + column;
    const Floats earlier = load(largest_ + column);
    Floats largest = earlier;
    Floats other = earlier;
    for (std::int64_t j = 0; j < keys; j += 2) {
      largest = max(load(scores + (j * query_block)), largest);
      other = max(load(scores + (smaller(j + 1, keys - 1) * query_block)), other);
    }
    largest = max(largest, other);
    Floats sum{};
#pragma GCC unroll 2
    for (std::int64_t j = 0; j < keys; ++j) {
      const Floats weight = exp(load(scores + (j * query_block)) - largest);
      store(scores + (j * query_block), weight);
      sum += weight;
    }
    const Floats decay = exp(earlier - largest);
    store(largest_ + column, largest);
    store(sums_ + column, fma(load(sums_ + column), decay, sum));
    float* output = output_columns_.data + column;
    for (std::int64_t left = job_.value.width; left > 0; --left, output += query_block) {
      store(output, load(output) * decay);
    }
  }

  PUMICE_INLINE void drop(HeadRows queries, std::int64_t column, HeadRows keys) const {
    if (job_.drop_below == 0) return;
    const Dropout dropout(job_, queries, column);
    float* weights = scores_.values.data + column;
    for (std::int64_t key = keys.first; key < keys.end(); ++key, weights += query_block) {
      store(weights, load(weights) * dropout.factors(key));
    }
  }

  const Forward& job_;
  Matrices memory_;
  Scores scores_;
  Matrix query_rows_, query_columns_, values_, output_columns_;
  float largest_[query_block];
  float sums_[query_block];
};

std::int64_t count_tasks(const Forward& job) {
  return job.batches * job.heads * ceil_div(job.queries, query_block);
}

}  // namespace

std::int64_t attention_floats(const Forward& job) {
  return smaller(job.workers, count_tasks(job)) * QueryTask(job, nullptr).floats();
}

void run_attention(const Forward& job, float* workspace) {
  const std::int64_t blocks = ceil_div(job.queries, query_block);
  const std::int64_t floats = QueryTask(job, nullptr).floats();
  parallel_worker_tasks(count_tasks(job), job.workers, [&](std::int64_t task, std::int64_t worker) {
    const std::int64_t head = task / blocks;
    // Causal blocks grow with their position, so the last tasks are the short ones.
    const std::int64_t first = (blocks - 1 - (task % blocks)) * query_block;
    QueryTask(job, workspace + (worker * floats))
        .run(
            {head / job.heads, head % job.heads, first, smaller(job.queries - first, query_block)});
  });
}

}  // namespace pumice::PUMICE_TARGET
