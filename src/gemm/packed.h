// A piece of an operand in the order that tiles read it, and the product of two such pieces.
#pragma once

#include "gemm/error_check.h"
#include "simd/memory.h"

namespace pumice::PUMICE_TARGET {

// Panels of `width` lines, one after another, each with all its runs.
template <class Panels, int width>
struct Packed {
  static constexpr std::int64_t run_words = Panels::words_a_run * width;

  std::int64_t line_capacity;
  std::int64_t runs;
  float* words = nullptr;
  RunSummary* summaries = nullptr;  // [runs, line_capacity], unless the panels are exact

  PUMICE_INLINE Packed(std::int64_t lines, std::int64_t depth)
      : line_capacity(round_up(lines, width)), runs(ceil_div(depth, run_length)) {}

  [[nodiscard]] PUMICE_INLINE std::int64_t word_count() const {
    return line_capacity * runs * Panels::words_a_run;
  }
  [[nodiscard]] PUMICE_INLINE float* at(std::int64_t line, std::int64_t run) const {
    return words + ((((line / width) * runs) + run) * run_words) + (line % width);
  }
  [[nodiscard]] PUMICE_INLINE RunSummary* summaries_at(std::int64_t line, std::int64_t run) const {
    return summaries + (run * line_capacity) + line;
  }

  // Tasks are strips along the direction in which the operand is contiguous.
  static PUMICE_INLINE std::int64_t strip_count(const gemm::Lines& from, Piece whole) {
    return from.line_stride == 1 ? ceil_div(whole.depth, run_length) * strips_a_run(whole)
                                 : ceil_div(whole.lines, Stage::width);
  }

  void pack_strip(const gemm::Lines& from, Piece whole, std::int64_t strip) const {
    const bool across = from.line_stride == 1;
    std::int64_t line = across ? strip % strips_a_run(whole) * strip_lines : strip * Stage::width;
    std::int64_t run = across ? strip / strips_a_run(whole) : 0;
    const std::int64_t end_line = smaller(line + strip_lines, whole.lines);
    const auto piece_here = [&] {
      return Piece{whole.first_line + line, smaller(end_line - line, Stage::width),
                   whole.first_depth + (run * run_length),
                   smaller(whole.depth - (run * run_length), run_length)};
    };
    Stage stage;
    for (Piece piece = piece_here(); piece.lines > 0 && piece.depth > 0; piece = piece_here()) {
      stage.read(from, piece);
      const std::int64_t staged_line = line;
      const std::int64_t staged_run = run;
      (across ? line : run) += across ? Stage::width : 1;
      prefetch_piece(from, piece_here());
      pack_stage(stage, staged_line, staged_run, round_up(piece.depth, 4), whole.lines);
    }
  }

 private:
  static constexpr std::int64_t strip_lines = 16 * Stage::width;

  static PUMICE_INLINE std::int64_t strips_a_run(Piece whole) {
    return ceil_div(whole.lines, strip_lines);
  }

  PUMICE_INLINE void pack_stage(const Stage& stage, std::int64_t line, std::int64_t run,
                                std::int64_t depth, std::int64_t lines) const {
    const std::int64_t count = smaller(round_up(lines, width) - line, Stage::width);
    for (std::int64_t i = 0; i < count; i += lanes) {
      if constexpr (Panels::is_exact) {
        Panels::pack(at(line + i, run), width, stage, i, depth);
      } else {
        Panels::pack(at(line + i, run), width, stage, i, depth, summaries_at(line + i, run));
      }
    }
  }
};

template <class Panels>
using PackedLeft = Packed<Panels, left_panel_width>;
template <class Panels>
using PackedRight = Packed<Panels, Panels::vectors * lanes>;

// At most block_rows by block_columns.
struct Block {
  std::int64_t first_row, rows;
  std::int64_t first_column, columns;
};

// Adds one right panel's products with every row to a block's sums, and meanwhile fetches as many
// words from `next`.
template <class Panels, int used_vectors>
[[gnu::noinline, gnu::flatten]] void add_column_of_tiles(float* sums,
                                                         const PackedLeft<Panels>& left,
                                                         Block block, std::int64_t run,
                                                         const float* right, const float* next,
                                                         std::int64_t depth) {
  constexpr std::int64_t step_words = Panels::runs_a_step * PackedRight<Panels>::run_words;
  constexpr std::int64_t share = ceil_div(step_words, block_rows / product_tile_height);
  for (std::int64_t row = 0; row < block.rows; row += product_tile_height) {
    prefetch_ahead<share, 2>(next, row / product_tile_height * share);
    Panels::template add_tile<used_vectors>(sums + (row * block_columns),
                                            left.at(block.first_row + row, run), right, depth);
  }
}

// The block's place is counted within the packed pieces.
template <class Panels>
PUMICE_INLINE void add_block(float* sums, const PackedLeft<Panels>& left,
                             const PackedRight<Panels>& right, Block block, std::int64_t depth) {
  constexpr std::int64_t width = std::int64_t{Panels::vectors} * lanes;
  constexpr std::int64_t step = Panels::runs_a_step * run_length;
  for (std::int64_t done = 0; done < depth; done += step) {
    const std::int64_t run = done / run_length;
    const std::int64_t padded = round_up(smaller(depth - done, step), 4);
    for (std::int64_t column = 0; column < block.columns; column += width) {
      const float* panel = right.at(block.first_column + column, run);
      const float* next = panel;
      if (column + width < block.columns) {
        next = right.at(block.first_column + column + width, run);
      } else if (done + step < depth) {
        next = right.at(block.first_column, run + Panels::runs_a_step);
      }
      const auto add = [&]<int used> {
        add_column_of_tiles<Panels, used>(sums + column, left, block, run, panel, next, padded);
      };
      if constexpr (Panels::is_exact) {
        with_count<Panels::vectors>(ceil_div(block.columns - column, lanes), add);
      } else {
        add.template operator()<Panels::vectors>();
      }
    }
  }
}

}  // namespace pumice::PUMICE_TARGET
