// The first half of packing: a piece of an operand, whatever its dtype and strides, as floats with
// one line in each lane. The second half then needs no sum across lanes.
#pragma once

#include "gemm/convert.h"
#include "gemm/job.h"

namespace pumice::PUMICE_TARGET {

// Operands are packed in runs of this many values along the reduction.
constexpr std::int64_t run_length = 128;

// A range of lines and of depth. Depth starts at a multiple of run_length.
struct Piece {
  std::int64_t first_line, lines;
  std::int64_t first_depth, depth;
};

class Stage {
 public:
  // Whole cache lines of 16-bit values.
  static constexpr std::int64_t width = 32;

  // At most `width` lines and one run. Zeros fill up the lines, and the depth to a multiple of 4.
  void read(const gemm::Lines& from, Piece piece);

  [[nodiscard]] PUMICE_INLINE Floats at(std::int64_t depth, std::int64_t line) const {
    return load(values_ + (depth * width) + line);
  }

 private:
  alignas(64) float values_[run_length * width];
};

// Asks for a piece that will be read next. Its parts are too short for the hardware to foresee.
void prefetch_piece(const gemm::Lines& from, Piece piece);

}  // namespace pumice::PUMICE_TARGET
