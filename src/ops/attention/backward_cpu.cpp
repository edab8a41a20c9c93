// The backward pass, which computes the weights again. A task takes whole query heads, and sums the
// gradients of their keys and values in float32. Where those would be too few tasks, each head of a
// group has its own sums, which are then added in order.
#include "core/parallel.h"
#include "ops/attention/blocks.h"

namespace pumice::PUMICE_TARGET {
namespace {

using attention::Backward;

// The gradients of one head's keys and values.
struct KeySums {
  Matrices memory;
  Matrix keys, values;

  KeySums(const Backward& job, float* scratch)
      : memory(scratch),
        keys(memory.take(job.keys, job.key.width)),
        values(memory.take(job.keys, job.value.width)) {}

  void write(const Backward& job, HeadRows rows) const {
    write_rows(job.grad_key, rows, keys.from(rows.first, 0));
    write_rows(job.grad_value, rows, values.from(rows.first, 0));
  }
};

class HeadTask {
 public:
  HeadTask(const Backward& job, float* scratch)
      : job_(job),
        memory_(scratch),
        scores_(job, memory_),
        query_rows_(memory_.take(query_block, job.query.width)),
        query_columns_(memory_.take(query_rows_.stride, query_block)),
        grad_query_columns_(memory_.take(query_rows_.stride, query_block)),
        grad_rows_(memory_.take(query_block, job.value.width)),
        grad_columns_(memory_.take(grad_rows_.stride, query_block)),
        values_(memory_.take(key_block, job.value.width)),
        grad_scores_(memory_.take(key_block, query_block)) {}

  [[nodiscard]] std::int64_t floats() const { return memory_.taken(); }

  void run(HeadRows queries, const KeySums& sums) {
    read_queries(queries);
    for_each_key_block(job_, queries, [&](HeadRows keys) {
      if (scores_.compute(job_, queries, keys, query_columns_)) add_block(queries, keys, sums);
    });
    float scales[query_block];
    for (float& scale : scales) scale = job_.scale;
    write_columns(job_.grad_query, queries, grad_query_columns_, scales, query_rows_);
  }

 private:
  void read_queries(HeadRows queries) {
    read_both_ways(query_rows_, query_columns_, job_.query, queries, job_.scale);
    read_both_ways(grad_rows_, grad_columns_, job_.grad_output, queries, 1);
    memset(grad_query_columns_.data, 0, query_rows_.stride * query_block * sizeof(float));
    const Matrix outputs = values_;
    read_rows(outputs, job_.output, queries);
    const float* statistics = statistics_of(job_, queries);
    for (std::int64_t i = 0; i < queries.count; ++i) {
      Floats products{};
      for (std::int64_t j = 0; j < outputs.stride; j += lanes) {
        products = fma(load(outputs.row(i) + j), load(grad_rows_.row(i) + j), products);
      }
      mean_grads_[i] = reduce_sum(products);
      largest_[i] = statistics[2 * i];
      inverse_sums_[i] = statistics[(2 * i) + 1];
    }
  }

  void add_block(HeadRows queries, HeadRows keys, const KeySums& sums) {
    read_rows(values_, job_.value, keys);
    multiply_small({.output = grad_scores_,
                    .left = values_,
                    .right = grad_columns_,
                    .rows = keys.count,
                    .columns = queries.count,
                    .depth = job_.value.width});
    for (std::int64_t column = 0; column < queries.count; column += lanes) {
      if (job_.drop_below == 0) {
        differentiate(column, keys, [](Floats x, std::int64_t /*key*/) { return x; });
      } else {
        const Dropout dropout(job_, queries, column);
        differentiate(column, keys,
                      [&](Floats x, std::int64_t key) { return x * dropout.factors(key); });
      }
    }
    const auto add_over_queries = [&](Matrix to, Matrix weights, Matrix rows, std::int64_t width) {
      multiply_small({.output = to.from(keys.first, 0),
                      .left = weights,
                      .right = rows,
                      .rows = keys.count,
                      .columns = width,
                      .depth = queries.count,
                      .accumulate = true});
    };
    add_over_queries(sums.values, scores_.values, grad_rows_, job_.value.width);
    add_over_queries(sums.keys, grad_scores_, query_rows_, job_.key.width);
    multiply_small({.output = grad_query_columns_,
                    .left = scores_.keys,
                    .right = grad_scores_,
                    .rows = job_.key.width,
                    .columns = queries.count,
                    .depth = keys.count,
                    .left_is_transposed = true,
                    .accumulate = true});
  }

  // Turns scores into the weights that were applied, and those weights' gradients into the scores'.
  template <class Drop>
  PUMICE_INLINE void differentiate(std::int64_t column, HeadRows keys, const Drop& dropped) const {
    const Floats largest = load(largest_ + column);
    const Floats inverse_sum = load(inverse_sums_ + column);
    const Floats mean_grad = load(mean_grads_ + column);
    float* score = scores_.values.data + column;
    float* grad = grad_scores_.data + column;
#pragma GCC unroll 2
    for (std::int64_t j = 0; j < keys.count; ++j, score += query_block, grad += query_block) {
      const Floats weight = exp(load(score) - largest) * inverse_sum;
      const Floats applied = dropped(weight, keys.first + j);
      store(score, applied);
      store(grad, fma(applied, load(grad), -(weight * mean_grad)));
    }
  }

  const Backward& job_;
  Matrices memory_;
  Scores scores_;
  Matrix query_rows_, query_columns_, grad_query_columns_, grad_rows_, grad_columns_;
  Matrix values_, grad_scores_;
  float largest_[query_block]{};
  float inverse_sums_[query_block]{};
  float mean_grads_[query_block]{};  // of each query's weights, under those weights
};

// It follows from the shapes alone, so that the bits do not depend on the threads.
struct Division {
  bool splits_groups;
  std::int64_t heads_a_task, tasks, workers;
  std::int64_t task_floats, sum_floats;

  explicit Division(const Backward& job)
      : splits_groups(job.group > 1 && job.batches * job.heads / job.group < 32),
        heads_a_task(splits_groups ? 1 : job.group),
        tasks(job.batches * job.heads / heads_a_task),
        workers(smaller(job.workers, tasks)),
        task_floats(HeadTask(job, nullptr).floats()),
        sum_floats(KeySums(job, nullptr).memory.taken()) {}
};

void add_groups(const Backward& job, float* sums, std::int64_t sum_floats) {
  const std::int64_t key_heads = job.heads / job.group;
  const std::int64_t blocks = ceil_div(job.keys, key_block);
  parallel_tasks(job.batches * key_heads * blocks, [&](std::int64_t task) {
    const std::int64_t head = task / blocks;
    const std::int64_t first = task % blocks * key_block;
    const HeadRows rows{head / key_heads, head % key_heads, first,
                        smaller(job.keys - first, key_block)};
    const KeySums total(job, sums + (head * job.group * sum_floats));
    for (const Matrix& matrix : {total.keys, total.values}) {
      for (float* at = matrix.row(first); at < matrix.row(rows.end()); at += lanes) {
        Floats sum = load(at);
        for (std::int64_t i = 1; i < job.group; ++i) sum += load(at + (i * sum_floats));
        store(at, sum);
      }
    }
    total.write(job, rows);
  });
}

}  // namespace

std::int64_t attention_backward_floats(const Backward& job) {
  const Division division(job);
  return (division.workers * division.task_floats) +
         ((division.splits_groups ? division.tasks : division.workers) * division.sum_floats);
}

void run_attention_backward(const Backward& job, float* workspace) {
  const Division division(job);
  float* const all_sums = workspace + (division.workers * division.task_floats);
  parallel_worker_tasks(
      division.tasks, division.workers, [&](std::int64_t task, std::int64_t worker) {
        float* const own =
            all_sums + ((division.splits_groups ? task : worker) * division.sum_floats);
        memset(own, 0, division.sum_floats * sizeof(float));
        const KeySums sums(job, own);
        HeadTask runner(job, workspace + (worker * division.task_floats));
        const std::int64_t batch = task * division.heads_a_task / job.heads;
        const std::int64_t first_head = task * division.heads_a_task % job.heads;
        for (std::int64_t head = first_head; head < first_head + division.heads_a_task; ++head) {
          for (std::int64_t first = 0; first < job.queries; first += query_block) {
            runner.run({batch, head, first, smaller(job.queries - first, query_block)}, sums);
          }
        }
        if (!division.splits_groups) sums.write(job, {batch, first_head / job.group, 0, job.keys});
      });
  if (division.splits_groups) add_groups(job, all_sums, division.sum_floats);
}

}  // namespace pumice::PUMICE_TARGET
