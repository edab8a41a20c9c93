// The backward pass on the CPU. A row comes from memory once and is swept in cache: for its two
// sums and the parameters' gradients, then for grad_input, while the next row is prefetched.
//
// Rows are cut into parts by the shape alone. Each part sums the parameters' gradients over its
// rows in float, and the parts are then added in order in double. A long part moves its floats into
// doubles now and then, so that the error does not grow with the number of rows.
#include "ops/norm/operands_cpu.h"

namespace pumice::PUMICE_TARGET {
namespace {

struct Job : norm::Backward {
  std::int64_t parts;
  std::int64_t pitch;  // between the workspace's vectors
  float* weights;
  float* biases;       // with from_output
  float* reciprocals;  // likewise
  float* weight_partials;
  float* bias_partials;
  double* weight_totals;  // for long parts
  double* bias_totals;
};

// The workspace starts with weights, biases and reciprocals.
constexpr std::int64_t parameter_vectors = 3;

// More parts keep more threads busy, but each costs about as much as three more rows.
std::int64_t count_parts(const norm::Backward& problem) {
  std::int64_t few = 1;
  while (few < 8 && 16 * few <= problem.rows &&
         2 * few * task_elements <= problem.rows * problem.width) {
    few *= 2;
  }
  const std::int64_t many = smaller(problem.rows / 64, 256);
  return many > 8 ? many - (many % 8) : few;
}

// The most rows that one float sums.
constexpr std::int64_t run_rows = 64;

bool has_long_parts(const norm::Backward& problem) {
  return problem.rows > run_rows * count_parts(problem);
}

std::int64_t vectors_a_gradient(const norm::Backward& problem) {
  return count_parts(problem) * (has_long_parts(problem) ? 3 : 1);
}

// Vectors a multiple of 4 KB apart would compete for the same cache sets.
std::int64_t pitch_of(std::int64_t width) { return round_up(width, 16) + 80; }

// One row's inputs.
template <class X, class Y, bool from_output>
struct Inputs {
  Row<Y> grad_output;
  Row<std::conditional_t<from_output, Y, X>> saved;
  Row<Float32> weights, biases, reciprocals;
  Statistics statistics;

  PUMICE_INLINE Inputs(const Job& job, std::int64_t row)
      : grad_output(job.grad_output, row * job.width),
        saved(job.saved, row * job.width),
        weights(job.weights),
        biases(job.biases),
        reciprocals(job.reciprocals),
        statistics(Statistics::of(job.mean != nullptr ? job.mean[row] : 0, job.rstd[row])) {}

  template <class F>
  [[nodiscard]] PUMICE_INLINE F normal(std::int64_t column) const {
    const F value = saved.template get<F>(column);
    if constexpr (from_output) {
      return (value - biases.get<F>(column)) * reciprocals.get<F>(column);
    } else {
      return normalized(value, statistics);
    }
  }
};

template <class T>
T* partial(const Job& job, T* partials, std::int64_t part) {
  return partials == nullptr ? nullptr : partials + (part * job.pitch);
}

template <class X, class Y, bool from_output>
[[gnu::flatten]] Sums<double> accumulate(const Job& job, std::int64_t row, std::int64_t part,
                                         Span span) {
  const Inputs<X, Y, from_output> in(job, row);
  const Row<Float32> grad_weight(partial(job, job.weight_partials, part));
  const Row<Float32> grad_bias(partial(job, job.bias_partials, part));
  return sweep_sums<2>(
      span,
      [=]<class F>(Sums<F>& sums, std::int64_t column) {
        const F grad = in.grad_output.template get<F>(column);
        const F normal = in.template normal<F>(column);
        sums.add(grad * in.weights.template get<F>(column), normal);
        if (grad_weight.data != nullptr) {
          grad_weight.set(column, fma(grad, normal, grad_weight.get<F>(column)));
        }
        if (grad_bias.data != nullptr) grad_bias.set(column, grad + grad_bias.get<F>(column));
      },
      [=](std::int64_t column) {
        in.grad_output.stream(column);
        in.saved.stream(column);
      });
}

template <class X, class Y, bool from_output>
[[gnu::flatten]] void write_grad_input(const Job& job, std::int64_t row, std::int64_t ahead,
                                       Projection projection, Span span) {
  const Inputs<X, Y, from_output> in(job, row);
  const Inputs<X, Y, from_output> next(job, ahead);
  const Row<X> grad_sum(job.grad_sum, row * job.width);
  const Row<X> grad_input(job.grad_input, row * job.width);
  sweep(
      span,
      [=]<class F>(F, std::int64_t column) {
        const F g = in.grad_output.template get<F>(column) * in.weights.template get<F>(column);
        F result =
            input_gradient(g, in.template normal<F>(column), projection, in.statistics.own_rstd());
        if (grad_sum.data != nullptr) result += grad_sum.template get<F>(column);
        grad_input.set(column, result);
      },
      [=](std::int64_t column) {
        next.grad_output.prefetch(column);
        next.saved.prefetch(column);
        grad_input.stream(column);
      });
}

struct Sweeps {
  decltype(&accumulate<Float32, Float32, false>) sum;
  decltype(&write_grad_input<Float32, Float32, false>) write;
};

Sweeps choose_sweeps(const Job& job) {
  return with_format(job.grad_output.dtype, [&]<class Y>(Y) {
    return with_format(job.from_output ? job.grad_input.dtype : job.saved.dtype, [&]<class X>(X) {
      return job.from_output ? Sweeps{accumulate<Y, Y, true>, write_grad_input<X, Y, true>}
                             : Sweeps{accumulate<X, Y, false>, write_grad_input<X, Y, false>};
    });
  });
}

template <class T>
void clear(T* vector, Span span) {
  if (vector != nullptr) memset(vector + span.begin, 0, (span.end - span.begin) * sizeof(T));
}

// After the last run, the floats take the totals.
void bank(float* floats, double* totals, bool is_last, Span span) {
  if (totals == nullptr) return;
  for (std::int64_t i = span.begin; i < span.end; ++i) {
    totals[i] += floats[i];
    floats[i] = is_last ? static_cast<float>(totals[i]) : 0;
  }
}

// A next row of this size would push the present one and the parameters' sums out of the L2 cache.
constexpr std::int64_t crowding_row_bytes = std::int64_t{96} * 1024;

void differentiate_rows(const Job& job, const Sweeps& sweeps, const Segments& segments,
                        std::int64_t part, Span rows) {
  const std::int64_t batch = batch_rows(job.width);
  const std::int64_t lead = job.width * size_of(job.saved.dtype) < crowding_row_bytes ? batch : 0;
  for (std::int64_t first = rows.begin; first < rows.end; first += batch) {
    const std::int64_t end = smaller(first + batch, rows.end);
    Projection projections[largest_batch];
    for (std::int64_t row = first; row < end; ++row) {
      const auto sums = segments.sum([&](Span span) { return sweeps.sum(job, row, part, span); });
      projections[row - first] = projection_of(sums, job.centered, static_cast<double>(job.width));
    }
    if (job.grad_input.data == nullptr) continue;
    for (std::int64_t row = first; row < end; ++row) {
      const std::int64_t ahead = smaller(row + lead, job.rows - 1);
      segments.each(
          [&](Span span) { sweeps.write(job, row, ahead, projections[row - first], span); });
    }
  }
}

void run_part(const Job& job, const Sweeps& sweeps, const Segments& segments, std::int64_t part) {
  float* const floats[] = {partial(job, job.weight_partials, part),
                           partial(job, job.bias_partials, part)};
  double* const totals[] = {partial(job, job.weight_totals, part),
                            partial(job, job.bias_totals, part)};
  segments.each([&](Span span) {
    for (int i = 0; i < 2; ++i) {
      clear(floats[i], span);
      clear(totals[i], span);
    }
  });
  const std::int64_t end = job.rows * (part + 1) / job.parts;
  for (std::int64_t first = job.rows * part / job.parts; first < end; first += run_rows) {
    differentiate_rows(job, sweeps, segments, part, {first, smaller(first + run_rows, end)});
    segments.each([&](Span span) {
      for (int i = 0; i < 2; ++i) bank(floats[i], totals[i], first + run_rows >= end, span);
    });
  }
}

// Leaves the totals in the first part, on their way to `gradient`.
void add_parts(const Job& job, float* partials, const rows::Operand& gradient, Span span) {
  if (partials == nullptr) return;
  constexpr std::int64_t block = 512;
  for (std::int64_t first = span.begin; first < span.end; first += block) {
    const std::int64_t count = smaller(block, span.end - first);
    double totals[block]{};
    for (std::int64_t part = 0; part < job.parts; ++part) {
      const float* terms = partials + (part * job.pitch) + first;
      for (std::int64_t i = 0; i < count; ++i) totals[i] += terms[i];
    }
    for (std::int64_t i = 0; i < count; ++i) partials[first + i] = static_cast<float>(totals[i]);
  }
  with_format(gradient.dtype, [&]<class Format>(Format) {
    const Row<Float32> from(partials);
    const Row<Format> to(gradient.data);
    sweep(span, [=]<class F>(F, std::int64_t column) { to.set(column, from.get<F>(column)); });
  });
}

Job prepare(const norm::Backward& problem, float* workspace) {
  const std::int64_t width = problem.width;
  Job job{problem, count_parts(problem), pitch_of(width)};
  job.weights = widened(problem.weight, width, 1, workspace);
  if (problem.from_output) {
    job.biases = widened(problem.bias, width, 0, workspace + job.pitch);
    job.reciprocals = workspace + (2 * job.pitch);
    sweep({0, width}, [&]<class F>(F, std::int64_t column) {
      const F weight = Row<Float32>(job.weights).get<F>(column);
      Row<Float32>(job.reciprocals).set(column, 1.0F / weight);
    });
  }
  float* next = workspace + (parameter_vectors * job.pitch);
  const auto take = [&](const rows::Operand& gradient, float*& partials, double*& totals) {
    if (gradient.data == nullptr) return;
    partials = next;
    if (has_long_parts(problem)) totals = reinterpret_cast<double*>(next + (job.parts * job.pitch));
    next += vectors_a_gradient(problem) * job.pitch;
  };
  take(problem.grad_weight, job.weight_partials, job.weight_totals);
  take(problem.grad_bias, job.bias_partials, job.bias_totals);
  return job;
}

}  // namespace

std::int64_t norm_backward_floats(const norm::Backward& problem, Device /*device*/) {
  const int gradients =
      (problem.grad_weight.data != nullptr ? 1 : 0) + (problem.grad_bias.data != nullptr ? 1 : 0);
  return (parameter_vectors + (gradients * vectors_a_gradient(problem))) * pitch_of(problem.width);
}

void run_norm_backward(const norm::Backward& problem, float* workspace, Stream stream) {
  const std::int64_t elements = problem.rows * problem.width;
  advise_output(problem.grad_input, elements);
  advise_output({workspace}, norm_backward_floats(problem, stream.device));
  const Job job = prepare(problem, workspace);

  const Sweeps sweeps = choose_sweeps(job);
  const Segments segments(job.width, job.parts);
  const auto run_parts = [&](Span parts) {
    for (std::int64_t part = parts.begin; part < parts.end; ++part) {
      run_part(job, sweeps, segments, part);
    }
  };
  if (segments.shared()) {
    run_parts({0, job.parts});
  } else {
    share_out(job.parts, elements, run_parts);
  }
  share_out(job.width, job.parts * job.width, [&](Span columns) {
    add_parts(job, job.weight_partials, job.grad_weight, columns);
    add_parts(job, job.bias_partials, job.grad_bias, columns);
  });
}

}  // namespace pumice::PUMICE_TARGET
