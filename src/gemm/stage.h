// The first half of packing: a piece of an operand, whatever its dtype and strides, as floats with
// one line in each lane. The second half then needs no sum across lanes.
#pragma once

#include "gemm/convert.h"
#include "gemm/job.h"

namespace pumice::PUMICE_TARGET {

// Operands are packed in runs of this many values along the reduction.
constexpr std::int64_t run_length = 256;

// A range of lines and of depth. Depth starts at a multiple of run_length.
struct Piece {
  std::int64_t first_line, lines;
  std::int64_t first_depth, depth;
};

class Stage {
 public:
  // A stage takes half of the L1 cache.
  static constexpr std::int64_t width = 16;

  // At most `width` lines and one run. Zeros fill up the lines, and the depth to a multiple of 4.
  void read(const gemm::Lines& from, Piece piece);

  [[nodiscard]] PUMICE_INLINE Floats at(std::int64_t depth, std::int64_t line) const {
    return load(values_ + (depth * width) + line);
  }

  [[nodiscard]] PUMICE_INLINE std::int64_t first_depth() const { return first_depth_; }

 private:
  alignas(64) float values_[run_length * width];
  std::int64_t first_depth_;
};

// Asks for the piece that will be read next, a cache line at a time. Its parts are too short for
// the hardware to foresee, and a burst of requests would be dropped.
class Fetcher {
 public:
  PUMICE_INLINE Fetcher(const gemm::Lines& from, Piece piece) {
    const bool across = from.line_stride == 1;
    const std::int64_t size = from.dtype == DType::float32 ? 4 : 2;
    part_ = static_cast<const char*>(element_at(
        from.data, from.dtype,
        (piece.first_line * from.line_stride) + (piece.first_depth * from.depth_stride)));
    stride_ = (across ? from.depth_stride : from.line_stride) * size;
    bytes_ = (across ? piece.lines : piece.depth) * size;
    parts_left_ = across ? piece.depth : piece.lines;
  }

  // Called for every four vectors of a stage, it covers a piece as large.
  PUMICE_INLINE void operator()() {
    for (std::int64_t i = 0; i < ceil_div(lanes, 4) && parts_left_ > 0; ++i) {
      __builtin_prefetch(part_ + byte_, 0, 2);
      byte_ += 64;
      if (byte_ < bytes_) continue;
      byte_ = 0;
      if (--parts_left_ > 0) part_ += stride_;
    }
  }

 private:
  const char* part_;
  std::int64_t stride_, bytes_, parts_left_;
  std::int64_t byte_ = 0;
};

}  // namespace pumice::PUMICE_TARGET
