// The forward pass on the CPU. A row comes from memory once and is swept in cache: for its moments,
// then for the output, while the next row is prefetched.
#include "ops/norm/operands_cpu.h"

namespace pumice::PUMICE_TARGET {
namespace {

struct Job : norm::Forward {
  rows::Operand x;  // the input, or the sum
  float* weights;
  float* biases;
};

// In each sweep, `at` is the offset of the row and `ahead` that of the row to prefetch.
template <class Input, class Residual>
[[gnu::flatten]] void add_residual(const Job& job, std::int64_t at, std::int64_t ahead, Span span) {
  using Sum = std::conditional_t<std::is_same_v<Input, Residual>, Input, Float32>;
  const Row<Input> input(job.input, at);
  const Row<Residual> residual(job.residual, at);
  const Row<Sum> sum(job.sum, at);
  const Row<Input> next_input(job.input, ahead);
  const Row<Residual> next_residual(job.residual, ahead);
  sweep(
      span,
      [=]<class F>(F, std::int64_t column) {
        sum.set(column, input.template get<F>(column) + residual.template get<F>(column));
      },
      [=](std::int64_t column) {
        next_input.prefetch(column);
        next_residual.prefetch(column);
      });
}

template <class X>
[[gnu::flatten]] Sums<double> sum_around(const Job& job, std::int64_t at, float scale, float shift,
                                         Span span) {
  const Row<X> x(job.x, at);
  return sweep_sums<4>(
      span,
      [=]<class F>(Sums<F>& sums, std::int64_t column) {
        const F term = deviation(x.template get<F>(column), scale, shift);
        sums.add(term, term);
      },
      [](std::int64_t /*column*/) {});
}

template <class X, class Output, bool round_each_step>
[[gnu::flatten]] void write_output(const Job& job, std::int64_t at, std::int64_t ahead,
                                   Statistics row, Span span) {
  const Row<X> x(job.x, at);
  const Row<X> next(job.x, ahead);
  const Row<Output> output(job.output, at);
  const Row<Float32> weights(job.weights);
  const Row<Float32> biases(job.biases);
  sweep(
      span,
      [=]<class F>(F, std::int64_t column) {
        const F normal = normalized(x.template get<F>(column), row);
        const F weight = weights.get<F>(column);
        // Adding -0 changes nothing, not even the sign of a zero.
        const F bias = biases.data != nullptr ? biases.get<F>(column) : broadcast<F>(-0.0F);
        if constexpr (round_each_step) {
          output.set(column, Output::nearest(weight * Output::nearest(normal)) + bias);
        } else {
          output.set(column, fma(normal, weight, bias));
        }
      },
      [=](std::int64_t column) {
        next.prefetch(column);
        output.stream(column);
      });
}

struct Sweeps {
  decltype(&add_residual<Float32, Float32>) add;
  decltype(&sum_around<Float32>) sum;
  decltype(&write_output<Float32, Float32, false>) write;
};

Sweeps choose_sweeps(const Job& job) {
  Sweeps sweeps{};
  with_format(job.input.dtype, [&]<class Input>(Input) {
    with_format(job.residual.dtype,
                [&]<class Residual>(Residual) { sweeps.add = add_residual<Input, Residual>; });
  });
  with_format(job.x.dtype, [&]<class X>(X) {
    sweeps.sum = sum_around<X>;
    with_format(job.output.dtype, [&]<class Output>(Output) {
      sweeps.write =
          job.round_each_step ? write_output<X, Output, true> : write_output<X, Output, false>;
    });
  });
  return sweeps;
}

Statistics measure_row(const Job& job, const Sweeps& sweeps, const Segments& segments,
                       std::int64_t row) {
  const auto sum_row = [&](float scale, float shift) {
    return segments.sum(
        [&](Span span) { return sweeps.sum(job, row * job.width, scale, shift, span); });
  };
  const Statistics statistics =
      row_statistics(job.centered, static_cast<double>(job.width), job.eps, sum_row,
                     [](bool condition) { return condition; });
  if (job.mean != nullptr) job.mean[row] = statistics.own_mean();
  if (job.rstd != nullptr) job.rstd[row] = statistics.own_rstd();
  return statistics;
}

void normalize_rows(const Job& job, const Sweeps& sweeps, const Segments& segments, Span rows) {
  const std::int64_t batch = batch_rows(job.width);
  const auto ahead = [&](std::int64_t row) {
    return smaller(row + batch, rows.end - 1) * job.width;
  };
  for (std::int64_t first = rows.begin; first < rows.end; first += batch) {
    const std::int64_t end = smaller(first + batch, rows.end);
    Statistics statistics[largest_batch];
    for (std::int64_t row = first; row < end; ++row) {
      if (job.residual.data != nullptr) {
        segments.each([&](Span span) { sweeps.add(job, row * job.width, ahead(row), span); });
      }
      statistics[row - first] = measure_row(job, sweeps, segments, row);
    }
    for (std::int64_t row = first; row < end; ++row) {
      segments.each([&](Span span) {
        sweeps.write(job, row * job.width, ahead(row), statistics[row - first], span);
      });
    }
  }
}

}  // namespace

std::int64_t norm_forward_floats(const norm::Forward& problem, Device /*device*/) {
  const bool ready = problem.weight.data != nullptr && problem.weight.dtype == DType::float32 &&
                     problem.bias.dtype == DType::float32;
  return ready ? 0 : 2 * round_up(problem.width, lanes);
}

void run_norm_forward(const norm::Forward& problem, float* workspace, Stream /*stream*/) {
  const std::int64_t width = problem.width;
  const std::int64_t elements = problem.rows * width;
  Job job{problem, problem.residual.data != nullptr ? problem.sum : problem.input,
          widened(problem.weight, width, 1, workspace), static_cast<float*>(problem.bias.data)};
  if (problem.bias.dtype != DType::float32) {
    job.biases = widened(problem.bias, width, 0, workspace + round_up(width, lanes));
  }
  advise_output(problem.output, elements);
  advise_output(problem.sum, elements);

  const Sweeps sweeps = choose_sweeps(job);
  const Segments segments(width, problem.rows);
  const auto normalize = [&](Span rows) { normalize_rows(job, sweeps, segments, rows); };
  if (segments.shared()) {
    normalize({0, problem.rows});
  } else {
    share_out(problem.rows, elements, normalize);
  }
}

}  // namespace pumice::PUMICE_TARGET
