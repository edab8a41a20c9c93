// Runs a formula over the rows of a RowSet, on the CPU or on CUDA. The build compiles each
// *_rows.cpp for every back end, so its formulas are written once:
//
//   struct Square {
//     static constexpr int operands = 2;
//     static constexpr bool element_wise = true;  // so a long row may come in several pieces
//
//     template <class Team>
//     PUMICE_DEVICE_INLINE void operator()(Team& team, const rows::RowPiece<operands>& row) const {
//       team.sweep(row.width, [&](auto tile) {
//         auto x = tile.load(row[0]);
//         tile.each([&](int i) { x[i] *= x[i]; });
//         tile.store(row[1], x);
//       });
//     }
//   };
//   for_each_row("square", set, Square{}, stream);
//
// A team is the CPU thread or the CUDA threads that share a row.
//   sweep(width, body)    calls `body(tile)` for all of the first `width` columns
//   sum(width, body)      adds up the Sums<Lanes> that `body(tile)` returns
//   maximum(width, body)  the largest of the Lanes that it returns, which must not be NaN
//   leads()               true for one thread, which writes what the row has one of
// Every row must reach the same calls of `sum` and `maximum`.
//
// A tile is the columns that a thread holds at once, as a few values of type `Lanes`: vectors on
// the CPU, floats on CUDA. Operands' dtypes are branches around a whole tile, so they combine
// freely and a formula is compiled only once for all of them.
//   first(), width()          where the tile starts in the sweep, and how many columns it spans
//   each(body)                calls `body(i)` for each value
//   column(i)                 the columns of value i, counted from `first()`
//   inside(i, value, beyond)  `value`, with `beyond` in lanes past the end of the sweep
//   fill(value), load(operand), store(operand, values)
//   load_swapped(operand)     with each even column and the next exchanged; the width must be even
//   prefetch(operand, bytes)  a hint that the same columns, `bytes` further on, are needed next
//
// for_each_row takes a last argument `cut` if the formula starts or ends sweeps inside a row, which
// it may do at the multiples of `cut`.
#pragma once

#include "simd/math.h"

#ifdef PUMICE_VECTOR_TARGET
#include "rows/driver_cpu.h"
#else
#include "rows/driver_cuda.h"
#endif

namespace pumice::PUMICE_TARGET {

PUMICE_INLINE float element_of(const rows::Operand& operand, std::int64_t column) {
  return with_format(operand.dtype, [&]<class Format>(Format) {
    return Format::decode(static_cast<const Format::Storage*>(operand.data)[column]);
  });
}

}  // namespace pumice::PUMICE_TARGET
