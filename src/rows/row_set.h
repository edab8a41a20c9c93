// The rows of several tensors of one shape, as a row-wise kernel receives them.
#pragma once

#include <cstdint>

#include "rows/operand.h"

namespace pumice::rows {

// A row's elements are adjacent. The dimensions before it are merged where possible, and listed
// innermost first.
struct RowSet {
  static constexpr int max_operands = 5;
  static constexpr int max_rank = TensorView::max_rank - 1;

  std::int64_t count = 1;
  std::int64_t width = 0;
  int rank = 1;
  std::int64_t sizes[max_rank]{1};
  Operand operands[max_operands];
  std::int64_t steps[max_operands][max_rank]{};  // in bytes; zero where broadcast or absent
};

// One row of the first `n` operands, or a piece of it.
template <int n>
struct RowPiece {
  Operand operands[n];  // each at the piece's first element
  std::int64_t index = 0;
  std::int64_t first_column = 0;
  std::int64_t width;

  PUMICE_INLINE RowPiece(const RowSet& set, std::int64_t row) : width(set.width) {
    PUMICE_UNROLL
    for (int k = 0; k < n; ++k) operands[k].dtype = set.operands[k].dtype;
    seek(set, row);
  }

  PUMICE_INLINE void seek(const RowSet& set, std::int64_t row) {
    index = row;
    PUMICE_UNROLL
    for (int k = 0; k < n; ++k) operands[k].data = set.operands[k].data;
    PUMICE_NO_UNROLL
    for (int d = 0; d < set.rank; ++d) {
      const std::int64_t outer = d + 1 < set.rank ? row / set.sizes[d] : 0;
      move(set, d, row - (outer * set.sizes[d]));
      row = outer;
    }
  }

  PUMICE_INLINE const Operand& operator[](int operand) const { return operands[operand]; }

  // To the next row of the innermost dimension, which must have one.
  PUMICE_INLINE void advance(const RowSet& set) {
    move(set, 0, 1);
    ++index;
  }

  // At most `length` columns of a whole row.
  [[nodiscard]] PUMICE_INLINE RowPiece piece(std::int64_t first, std::int64_t length) const {
    RowPiece part = *this;
    PUMICE_UNROLL
    for (int k = 0; k < n; ++k) {
      if (operands[k].data != nullptr) part.operands[k] = operands[k].from(first);
    }
    part.first_column = first;
    part.width = smaller(length, width - first);
    return part;
  }

 private:
  PUMICE_INLINE void move(const RowSet& set, int dimension, std::int64_t distance) {
    PUMICE_UNROLL
    for (int k = 0; k < n; ++k) {
      operands[k].data = operands[k].at(0) + (distance * set.steps[k][dimension]);
    }
  }
};

}  // namespace pumice::rows
