// How the CPU kernels walk along a row, and share rows or the segments of one among threads.
#pragma once

#include <type_traits>

#include "core/parallel.h"
#include "formats/floating.h"
#include "pumice/runtime.h"
#include "rows/operand.h"
#include "rows/reductions.h"
#include "simd/memory.h"

namespace pumice::PUMICE_TARGET {

struct Span {
  std::int64_t begin;
  std::int64_t end;
};

// A row in one format. F is `Floats`, or `float` for the columns that fill no vector.
template <class Format>
struct Row {
  Format::Storage* data;

  PUMICE_INLINE explicit Row(void* start) : data(static_cast<Format::Storage*>(start)) {}
  // An absent operand gives a row without data.
  PUMICE_INLINE Row(const rows::Operand& operand, std::int64_t offset) : Row(operand.data) {
    if (data != nullptr) data += offset;
  }

  template <class F>
  [[nodiscard]] PUMICE_INLINE F get(std::int64_t column) const {
    if constexpr (std::is_same_v<F, float>) {
      return Format::decode(data[column]);
    } else {
      return Format::load(data + column);
    }
  }
  template <class F>
  PUMICE_INLINE void set(std::int64_t column, F value) const {
    if constexpr (std::is_same_v<F, float>) {
      data[column] = Format::encode(value);
    } else {
      Format::store(data + column, value);
    }
  }
  // Asks for the two vectors at `column`.
  PUMICE_INLINE void prefetch(std::int64_t column) const {
    constexpr int line = 64 / sizeof(*data);
    for (int i = 0; i < 2 * lanes; i += line) __builtin_prefetch(data + column + i, 0, 2);
  }
  // Asks for two vectors that this sweep will soon reach. A store waits for its line as a load
  // does.
  PUMICE_INLINE void stream(std::int64_t column) const {
    prefetch_ahead<2 * lanes>(data + column, 1024 / sizeof(*data));
  }
};

// Calls `body(F{}, column)` across the span, and `prefetch(column)` every two vectors.
template <class Body, class Prefetch>
PUMICE_INLINE void sweep(Span span, const Body& body, const Prefetch& prefetch) {
  constexpr std::int64_t step = std::int64_t{2} * lanes;
  std::int64_t column = span.begin;
  for (; column + step <= span.end; column += step) {
    prefetch(column);
    body(Floats{}, column);
    body(Floats{}, column + lanes);
  }
  if (column + lanes <= span.end) {
    body(Floats{}, column);
    column += lanes;
  }
  for (; column < span.end; ++column) body(0.0F, column);
}

template <class Body>
PUMICE_INLINE void sweep(Span span, const Body& body) {
  sweep(span, body, [](std::int64_t /*column*/) {});
}

// Calls `add(sums, column)` across the span, with Sums<Floats> or Sums<float>. No float takes more
// than about 32 terms, so the error does not grow with the width. `prefetch(column)` comes once in
// `chains` vectors.
template <int chains, class Add, class Prefetch>
PUMICE_INLINE Sums<double> sweep_sums(Span span, const Add& add, const Prefetch& prefetch) {
  constexpr std::int64_t step = std::int64_t{chains} * lanes;
  Sums<double> total{};
  std::int64_t column = span.begin;
  while (column + lanes <= span.end) {
    const std::int64_t end = smaller(column + (32 * step), span.end);
    Sums<Floats> sums[chains]{};
    for (; column + step <= end; column += step) {
      prefetch(column);
      PUMICE_UNROLL
      for (std::int64_t i = 0; i < chains; ++i) add(sums[i], column + (i * lanes));
    }
    for (; column + lanes <= end; column += lanes) add(sums[0], column);
    PUMICE_UNROLL
    for (int i = 1; i < chains; ++i) sums[0] += sums[i];
    total += {reduce_sum(sums[0].plain), reduce_sum(sums[0].product)};
  }
  Sums<float> rest{};
  for (; column < span.end; ++column) add(rest, column);
  total += {rest.plain, rest.product};
  return total;
}

// A row cut into segments by its width alone. Their sums are added in order, so a row gives the
// same bits whether one thread takes it or many.
class Segments {
 public:
  // Threads share each row if there are too few `independent` pieces of work to go round.
  PUMICE_INLINE Segments(std::int64_t width, std::int64_t independent)
      : width_(width),
        length_(round_up(ceil_div(width, most), shortest)),
        count_(ceil_div(width, length_)),
        shared_(count_ >= 4 && independent < smaller(count_, thread_count())) {}

  [[nodiscard]] PUMICE_INLINE bool shared() const { return shared_; }

  template <class Body>
  PUMICE_INLINE void each(const Body& body) const {
    if (shared_) {
      parallel_tasks(count_, [&](std::int64_t index) { body(span(index)); });
    } else {
      body(Span{0, width_});
    }
  }

  template <class Body>
  [[nodiscard]] PUMICE_INLINE Sums<double> sum(const Body& body) const {
    if (count_ == 1) return body(Span{0, width_});
    Sums<double> parts[most];
    if (shared_) {
      parallel_tasks(count_, [&](std::int64_t index) { parts[index] = body(span(index)); });
    }
    Sums<double> total{};
    for (std::int64_t i = 0; i < count_; ++i) total += shared_ ? parts[i] : body(span(i));
    return total;
  }

 private:
  static constexpr std::int64_t most = 128;
  static constexpr std::int64_t shortest = 16384;

  [[nodiscard]] PUMICE_INLINE Span span(std::int64_t index) const {
    return {index * length_, smaller((index + 1) * length_, width_)};
  }

  std::int64_t width_, length_, count_;
  bool shared_;
};

// Fewer elements than this are not worth waking a thread for.
constexpr std::int64_t task_elements = 16384;

// Calls `body(span)` on runs of `count` items that hold `elements` in all. Runs are long: threads
// that meet in a fresh huge page each clear one, and all but one are thrown away.
template <class Body>
PUMICE_INLINE void share_out(std::int64_t count, std::int64_t elements, const Body& body) {
  const std::int64_t worthwhile = smaller(count, elements / task_elements);
  if (worthwhile < 2) {
    body(Span{0, count});
    return;
  }
  constexpr std::int64_t long_run = std::int64_t{1} << 22;
  const std::int64_t threads = thread_count();
  const std::int64_t rounds = smaller(ceil_div(elements, threads * long_run), 8);
  const std::int64_t tasks = smaller(worthwhile, threads * rounds);
  parallel_tasks(tasks, [&](std::int64_t task) {
    body(Span{count * task / tasks, count * (task + 1) / tasks});
  });
}

}  // namespace pumice::PUMICE_TARGET
