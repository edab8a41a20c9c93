// The row-wise driver on the CPU, where a thread takes a run of rows. driver.h documents it.
#pragma once

#include <utility>

#include "rows/row_set.h"
#include "rows/sweeps.h"
#include "simd/math.h"

#define PUMICE_DEVICE_INLINE PUMICE_INLINE

namespace pumice::PUMICE_TARGET {

using Lanes = Floats;

constexpr int tile_vectors = lanes == 16 ? 2 : 4;
constexpr int tile_columns = tile_vectors * lanes;

struct TileValues {
  Floats vectors[tile_vectors];

  PUMICE_INLINE Floats& operator[](int i) { return vectors[i]; }
  PUMICE_INLINE Floats operator[](int i) const { return vectors[i]; }
};

// The ends of rows stay out of line, which keeps the formulas' code small.
[[gnu::noinline]] inline void widen_few(float* to, rows::Operand from, int count) {
  with_format(from.dtype, [&]<class Format>(Format) {
    sweep({0, count}, [&]<class F>(F, std::int64_t column) {
      Row<Float32>(to).set(column, Row<Format>(from.data).template get<F>(column));
    });
  });
}

[[gnu::noinline]] inline void narrow_few(rows::Operand to, float* from, int count) {
  with_format(to.dtype, [&]<class Format>(Format) {
    sweep({0, count}, [&]<class F>(F, std::int64_t column) {
      Row<Format>(to.data).set(column, Row<Float32>(from).get<F>(column));
    });
  });
}

template <class Vector, std::size_t... lane>
PUMICE_INLINE Vector with_pairs_swapped(Vector x, std::index_sequence<lane...> /*lanes*/) {
  return __builtin_shufflevector(x, x, (lane ^ 1U)...);
}

template <bool whole>
class RowTile {
 public:
  PUMICE_INLINE RowTile(std::int64_t first, int width) : first_(first), width_(width) {}

  [[nodiscard]] PUMICE_INLINE std::int64_t first() const { return first_; }
  [[nodiscard]] PUMICE_INLINE int width() const { return width_; }

  template <class Body>
  static PUMICE_INLINE void each(const Body& body) {
    PUMICE_UNROLL
    for (int i = 0; i < tile_vectors; ++i) body(i);
  }

  static PUMICE_INLINE Ints column(int i) { return as_signed(lane_indices()) + (i * lanes); }

  [[nodiscard]] PUMICE_INLINE Floats inside(int i, Floats value, float beyond) const {
    return whole ? value : select(column(i) < width_, value, broadcast<Floats>(beyond));
  }

  static PUMICE_INLINE TileValues fill(float value) {
    TileValues values;
    each([&](int i) { values[i] = broadcast<Floats>(value); });
    return values;
  }

  [[nodiscard]] PUMICE_INLINE TileValues load(const rows::Operand& from) const {
    if constexpr (whole) {
      return with_format(from.dtype, [&]<class Format>(Format) {
        return load_from<Format>(streamed<Format>(from));
      });
    } else {
      float padded[tile_columns]{};
      widen_few(padded, from.from(first_), width_);
      return load_from<Float32>(padded);
    }
  }

  template <int count = lanes>
  [[nodiscard]] PUMICE_INLINE TileValues load_swapped(const rows::Operand& from) const {
    const TileValues values = load(from);
    TileValues swapped;
    each([&](int i) {
      if constexpr (count == 1) {
        swapped[i] = values[i ^ 1];
      } else {
        swapped[i] = with_pairs_swapped(values[i], std::make_index_sequence<count>{});
      }
    });
    return swapped;
  }

  PUMICE_INLINE void store(const rows::Operand& to, const TileValues& values) const {
    if constexpr (whole) {
      with_format(to.dtype,
                  [&]<class Format>(Format) { store_to<Format>(streamed<Format>(to), values); });
    } else {
      float padded[tile_columns];
      store_to<Float32>(padded, values);
      narrow_few(to.from(first_), padded, width_);
    }
  }

  PUMICE_INLINE void prefetch(const rows::Operand& operand, std::int64_t bytes) const {
    prefetch_ahead<tile_columns * sizeof(float)>(operand.at(first_), bytes);
  }

 private:
  // The tile's address. It also asks for what the sweep will soon reach.
  template <class Format>
  [[nodiscard]] PUMICE_INLINE Format::Storage* streamed(const rows::Operand& operand) const {
    auto* start = static_cast<Format::Storage*>(operand.data) + first_;
    prefetch_ahead<tile_columns>(start, 1024 / sizeof(*start));
    return start;
  }

  template <class Format>
  static PUMICE_INLINE TileValues load_from(const Format::Storage* from) {
    TileValues values;
    each([&](int i) { values[i] = Format::load(from + (std::int64_t{i} * lanes)); });
    return values;
  }

  template <class Format>
  static PUMICE_INLINE void store_to(Format::Storage* to, const TileValues& values) {
    each([&](int i) { Format::store(to + (std::int64_t{i} * lanes), values[i]); });
  }

  std::int64_t first_;
  int width_;
};

class RowTeam {
 public:
  static PUMICE_INLINE bool leads() { return true; }

  template <class Body>
  static PUMICE_INLINE void sweep(std::int64_t width, const Body& body) {
    sweep_span({0, width}, body);
  }

  // No float takes more than 32 tiles, so the error does not grow with the width.
  template <class Body>
  static PUMICE_INLINE Sums<float> sum(std::int64_t width, const Body& body) {
    constexpr std::int64_t run = std::int64_t{32} * tile_columns;
    Sums<double> total{};
    for (std::int64_t first = 0; first < width; first += run) {
      Sums<Floats> sums{};
      sweep_span({first, smaller(first + run, width)}, [&](auto tile) { sums += body(tile); });
      total += {reduce_sum(sums.plain), reduce_sum(sums.product)};
    }
    return {static_cast<float>(total.plain), static_cast<float>(total.product)};
  }

  template <class Body>
  static PUMICE_INLINE float maximum(std::int64_t width, const Body& body) {
    auto top = broadcast<Floats>(-infinity);
    sweep(width, [&](auto tile) { top = max(body(tile), top); });
    return bit_cast<float>(ordered(reduce_max(ordered(as_signed(to_bits(top))))));
  }

 private:
  template <class Body>
  static PUMICE_INLINE void sweep_span(Span span, const Body& body) {
    std::int64_t first = span.begin;
    for (; first + tile_columns <= span.end; first += tile_columns) {
      body(RowTile<true>(first, tile_columns));
    }
    if (first < span.end) body(RowTile<false>(first, static_cast<int>(span.end - first)));
  }
};

// Each row has `pieces` pieces, and `span` counts those. The formula comes by value so that the
// compiler knows that no store changes it.
template <class Formula>
[[gnu::flatten, gnu::noinline]] void run_pieces(const rows::RowSet& set, const Formula formula,
                                                std::int64_t pieces, Span span) {
  using Piece = rows::RowPiece<Formula::operands>;
  RowTeam team;
  Piece row(set, span.begin / pieces);
  std::int64_t piece = span.begin % pieces;
  // Short rows cannot afford the divisions that find a row from its index.
  std::int64_t rows_in_step = set.sizes[0] - (row.index % set.sizes[0]);
  for (std::int64_t left = span.end - span.begin;;) {
    if constexpr (Formula::element_wise) {
      formula(team, row.piece(piece * task_elements, task_elements));
    } else {
      formula(team, row);
    }
    if (--left == 0) return;
    if (Formula::element_wise && ++piece < pieces) continue;
    piece = 0;
    if (--rows_in_step > 0) {
      row.advance(set);
    } else {
      row.seek(set, row.index + 1);
      rows_in_step = set.sizes[0];
    }
  }
}

template <class Formula>
void for_each_row(const char* /*name*/, const rows::RowSet& set, const Formula& formula,
                  Stream /*stream*/, std::int64_t /*cut*/ = 0) {
  const std::int64_t pieces = Formula::element_wise ? ceil_div(set.width, task_elements) : 1;
  if (set.count * pieces == 0) return;
  share_out(set.count * pieces, set.count * set.width,
            [&](Span span) { run_pieces(set, formula, pieces, span); });
}

}  // namespace pumice::PUMICE_TARGET
