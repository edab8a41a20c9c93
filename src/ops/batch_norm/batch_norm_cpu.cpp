// Batch normalization on the CPU. The matrix is read as one flat array, in periods of whole rows
// that are also whole vectors. Whatever a channel has one of is repeated to fill a period, so every
// width runs at the full vector length and reads memory in order.
#include "core/parallel.h"
#include "ops/batch_norm/formulas.h"
#include "simd/memory.h"

namespace pumice::PUMICE_TARGET {
namespace {

// Enough vectors lie between two additions to one sum that the second need not wait.
constexpr std::int64_t least_period = 128;
// The number of terms in a float32 sum.
constexpr std::int64_t periods_per_task = 128;
// A task's shift is the mean of these, which lets rounding errors grow eightfold at most.
constexpr std::int64_t periods_sampled = periods_per_task / 8;
constexpr int patterns = 5;
constexpr std::size_t prefetch_distance = 1024;

// Where a sweep is, and how it loads and stores there: a Floats at a time, or a float.
template <class Format, class F>
struct Place {
  static constexpr bool single = sizeof(F) == sizeof(float);
  using Storage = Format::Storage;

  std::int64_t element;
  std::int64_t phase;  // within the period

  [[nodiscard]] PUMICE_INLINE F read(const rows::Operand& matrix) const {
    const Storage* from = static_cast<const Storage*>(matrix.data) + element;
    if constexpr (single) {
      return Format::decode(*from);
    } else {
      prefetch_ahead<1>(from, prefetch_distance);
      return Format::load(from);
    }
  }
  PUMICE_INLINE void write(const rows::Operand& matrix, F value) const {
    Storage* to = static_cast<Storage*>(matrix.data) + element;
    if constexpr (single) {
      *to = Format::encode(value);
    } else {
      Format::store(to, value);
    }
  }
  [[nodiscard]] PUMICE_INLINE F of(const float* pattern) const {
    F value;
    memcpy(&value, pattern + phase, sizeof value);
    return value;
  }
  PUMICE_INLINE void set(float* pattern, F value) const {
    memcpy(pattern + phase, &value, sizeof value);
  }
  [[nodiscard]] PUMICE_INLINE Affine<F> affine(const float* first, std::int64_t period) const {
    return {of(first), of(first + period), of(first + (2 * period))};
  }
  PUMICE_INLINE void add(Sums<float*> sums, F value, F factor) const {
    set(sums.plain, of(sums.plain) + value);
    set(sums.product, fma(value, factor, of(sums.product)));
  }
};

// The division into tasks, which depends only on the sizes, and the parts of the workspace.
class Plan {
 public:
  Plan(std::int64_t rows, std::int64_t channels, void* workspace = nullptr)
      : rows_(rows), channels_(channels), period_(channels), workspace_(workspace) {
    while (period_ % lanes != 0 || period_ < least_period) period_ *= 2;
    task_rows_ = period_ / channels * periods_per_task;
  }

  [[nodiscard]] std::int64_t period() const { return period_; }
  [[nodiscard]] std::int64_t tasks() const { return ceil_div(rows_, task_rows_); }
  [[nodiscard]] std::int64_t rows_of(std::int64_t task, std::int64_t periods) const {
    return smaller(rows_ - (task * task_rows_), period_ / channels_ * periods);
  }
  [[nodiscard]] std::int64_t bytes(bool sums) const {
    return (channels_ * std::int64_t{sizeof(Sums<double>)}) + cache_line +
           ((patterns + (sums ? 3 * tasks() : 0)) * period_ * std::int64_t{sizeof(float)});
  }

  [[nodiscard]] Sums<double>* totals() const { return static_cast<Sums<double>*>(workspace_); }
  [[nodiscard]] float* pattern(std::int64_t index) const {
    const auto end = reinterpret_cast<std::uintptr_t>(totals() + channels_);
    char* aligned = reinterpret_cast<char*>(totals() + channels_) + (-end % cache_line);
    return reinterpret_cast<float*>(aligned) + (index * period_);
  }
  [[nodiscard]] float* shift(std::int64_t task) const { return pattern(patterns + (3 * task)); }
  [[nodiscard]] Sums<float*> sums(std::int64_t task) const {
    return {shift(task) + period_, shift(task) + (2 * period_)};
  }

  // From the first row of a period to all of them, and back as their sum.
  void repeat(float* pattern) const {
    for (std::int64_t known = channels_; known < period_; known *= 2) {
      memcpy(pattern + known, pattern, known * sizeof(float));
    }
  }
  void fold(float* pattern) const {
    for (std::int64_t half = period_ / 2; half >= channels_; half /= 2) {
      for (std::int64_t i = 0; i < half; ++i) pattern[i] += pattern[half + i];
    }
  }

  void repeat_affine(const float* coefficients) const {
    for (int row = 0; row < 3; ++row) {
      memcpy(pattern(row), coefficients + (row * channels_), channels_ * sizeof(float));
      repeat(pattern(row));
    }
  }

  // Calls `body(place)` over a task's first `periods`. Stores cannot alias a copy of the body, so
  // what it has captured by value stays in registers.
  template <class Body>
  void sweep(DType dtype, std::int64_t task, std::int64_t periods, const Body& given) const {
    const std::int64_t first = task * task_rows_ * channels_;
    const std::int64_t end = first + (rows_of(task, periods) * channels_);
    with_format(dtype, [&]<class Format>(Format) __attribute__((flatten)) {
      const Body body = given;
      const std::int64_t period = period_;
      for (std::int64_t start = first; start < end; start += period) {
        const std::int64_t count = smaller(period, end - start);
        std::int64_t i = 0;
        for (; i + lanes <= count; i += lanes) body(Place<Format, Floats>{start + i, i});
        for (; i < count; ++i) body(Place<Format, float>{start + i, i});
      }
    });
  }

  // Leaves the task's Sums of each channel at the start of `sums(task)`.
  template <class Body>
  void add_up(DType dtype, std::int64_t task, const Body& body) const {
    memset(sums(task).plain, 0, 2 * period_ * sizeof(float));
    sweep(dtype, task, periods_per_task, body);
    fold(sums(task).plain);
    fold(sums(task).product);
  }

 private:
  static constexpr std::int64_t cache_line = 64;

  std::int64_t rows_;
  std::int64_t channels_;
  std::int64_t period_;
  std::int64_t task_rows_;
  void* workspace_;
};

void measure_part(const batch_norm::Forward& job, const Plan& plan, std::int64_t task) {
  const rows::Operand input = job.input;
  float* shift = plan.shift(task);
  memset(shift, 0, plan.period() * sizeof(float));
  plan.sweep(input.dtype, task, periods_sampled,
             [=](auto at) { at.set(shift, at.of(shift) + at.read(input)); });
  plan.fold(shift);
  const auto sampled = static_cast<float>(plan.rows_of(task, periods_sampled));
  for (std::int64_t c = 0; c < job.channels; ++c) shift[c] = finite_or_zero(shift[c] / sampled);
  plan.repeat(shift);
  plan.add_up(input.dtype, task, [=, sums = plan.sums(task)](auto at) {
    const auto deviation = at.read(input) - at.of(shift);
    at.add(sums, deviation, deviation);
  });
}

void measure(const batch_norm::Forward& job, const Plan& plan) {
  parallel_tasks(plan.tasks(), [&](std::int64_t task) { measure_part(job, plan, task); });
  float* origin = plan.pattern(0);
  for (std::int64_t c = 0; c < job.channels; ++c) origin[c] = origin_of(job, c);
  Sums<double>* totals = plan.totals();
  for (std::int64_t task = 0; task < plan.tasks(); ++task) {
    const auto count = static_cast<double>(plan.rows_of(task, periods_per_task));
    const Sums<float*> sums = plan.sums(task);
    const float* shift = plan.shift(task);
    for (std::int64_t c = 0; c < job.channels; ++c) {
      totals[c] += moved_to_origin({sums.plain[c], sums.product[c]}, count, shift[c], origin[c]);
    }
  }
}

template <class At, class F>
PUMICE_INLINE F gradient_behind_relu(const batch_norm::Backward& job, At at, F x,
                                     const Affine<F>& affine) {
  const F g = at.read(job.grad_output);
  if (!job.relu) return g;
  return gated(job.output.data != nullptr ? at.read(job.output) : affine(x), g);
}

void add_up_gradients(const batch_norm::Backward& job, const Plan& plan) {
  const float* affines = plan.pattern(0);
  const std::int64_t period = plan.period();
  parallel_tasks(plan.tasks(), [&](std::int64_t task) {
    plan.add_up(job.input.dtype, task, [=, sums = plan.sums(task)](auto at) {
      const auto x = at.read(job.input);
      const auto affine = at.affine(affines, period);
      at.add(sums, gradient_behind_relu(job, at, x, affine), x - affine.mean);
    });
  });
  Sums<double>* totals = plan.totals();
  memset(totals, 0, job.channels * sizeof *totals);
  for (std::int64_t task = 0; task < plan.tasks(); ++task) {
    const Sums<float*> sums = plan.sums(task);
    for (std::int64_t c = 0; c < job.channels; ++c) totals[c] += {sums.plain[c], sums.product[c]};
  }
}

}  // namespace

std::int64_t batch_norm_bytes(std::int64_t rows, std::int64_t channels, bool sums) {
  return Plan(rows, channels).bytes(sums);
}

void run_batch_norm_forward(const batch_norm::Forward& job, void* workspace, Stream /*stream*/) {
  const Plan plan(job.rows, job.channels, workspace);
  if (job.statistics != BatchStatistics::recorded) {
    memset(plan.totals(), 0, job.channels * sizeof(Sums<double>));
    if (job.statistics == BatchStatistics::batch) measure(job, plan);
    for (std::int64_t c = 0; c < job.channels; ++c) finish_statistics(job, c, plan.totals()[c]);
  }
  plan.repeat_affine(job.coefficients);
  const auto normalize = [job, affines = plan.pattern(0), period = plan.period()](auto at) {
    auto y = at.affine(affines, period)(at.read(job.input));
    if (job.residual.data != nullptr) y += at.read(job.residual);
    at.write(job.output, job.relu ? gated(y, y) : y);
  };
  parallel_tasks(plan.tasks(), [&](std::int64_t task) {
    plan.sweep(job.input.dtype, task, periods_per_task, normalize);
  });
}

void run_batch_norm_backward(const batch_norm::Backward& job, void* workspace, Stream /*stream*/) {
  const Plan plan(job.rows, job.channels, workspace);
  plan.repeat_affine(job.coefficients);
  float* offsets = plan.pattern(3);
  float* slopes = plan.pattern(4);
  if (job.needs_sums()) {
    add_up_gradients(job, plan);
    for (std::int64_t c = 0; c < job.channels; ++c) {
      const Trend<float> trend = finish_gradients(job, c, plan.totals()[c]);
      offsets[c] = trend.offset;
      slopes[c] = trend.slope;
    }
    plan.repeat(offsets);
    plan.repeat(slopes);
  }
  if (!job.writes_rows()) return;
  const auto propagate = [=, affines = plan.pattern(0), period = plan.period()](auto at) {
    const auto x = at.read(job.input);
    const auto affine = at.affine(affines, period);
    auto g = gradient_behind_relu(job, at, x, affine);
    if (job.grad_residual.data != nullptr) at.write(job.grad_residual, g);
    if (job.grad_input.data == nullptr) return;
    if (job.batch_statistics) {
      g = Trend<decltype(g)>{at.of(offsets), at.of(slopes)}.removed_from(g, x - affine.mean);
    }
    at.write(job.grad_input, g * affine.scale);
  };
  parallel_tasks(plan.tasks(), [&](std::int64_t task) {
    plan.sweep(job.input.dtype, task, periods_per_task, propagate);
  });
}

}  // namespace pumice::PUMICE_TARGET
