#include "gemm/stage.h"

namespace pumice::PUMICE_TARGET {
namespace {

constexpr std::int64_t width = Stage::width;

template <class Format>
PUMICE_INLINE void read_across(float* to, const typename Format::Storage* from, std::int64_t stride,
                               std::int64_t lines, std::int64_t depth) {
  for (std::int64_t k = 0; k < depth; ++k, from += stride, to += width) {
    for (std::int64_t line = 0; line < lines; line += lanes) {
      store(to + line, Format::load(from + line));
    }
  }
}

PUMICE_INLINE void read_along(float* to, const void* from, DType dtype, std::int64_t stride,
                              std::int64_t lines, std::int64_t depth) {
  alignas(64) float rows[lanes * run_length];
  for (std::int64_t line = 0; line < lines; line += lanes) {
    if (dtype == DType::float32) {
      transpose_lanes(to + line, width, static_cast<const float*>(from) + (line * stride), stride,
                      depth);
      continue;
    }
    for (std::int64_t i = 0; i < lanes; ++i) {
      widen(rows + (i * run_length), element_at(from, dtype, (line + i) * stride), dtype, depth);
    }
    transpose_lanes(to + line, width, rows, run_length, depth);
  }
}

}  // namespace

void Stage::read(const gemm::Lines& from, Piece piece) {
  first_depth_ = piece.first_depth;
  const std::int64_t padded_depth = round_up(piece.depth, 4);
  if (piece.lines < width || piece.depth < padded_depth) {
    memset(values_, 0, padded_depth * width * sizeof(float));
  }
  with_format(from.dtype, [&]<class Format>(Format) {
    const auto* start = static_cast<const Format::Storage*>(from.data) +
                        (piece.first_line * from.line_stride) +
                        (piece.first_depth * from.depth_stride);
    const std::int64_t whole_lines = piece.lines / lanes * lanes;
    std::int64_t whole_depth = 0;
    if (from.line_stride == 1) {
      whole_depth = piece.depth;
      read_across<Format>(values_, start, from.depth_stride, whole_lines, whole_depth);
    } else if (from.depth_stride == 1) {
      whole_depth = piece.depth / 4 * 4;
      read_along(values_, start, from.dtype, from.line_stride, whole_lines, whole_depth);
    }
    for (std::int64_t line = 0; line < piece.lines; ++line) {
      for (std::int64_t k = line < whole_lines ? whole_depth : 0; k < piece.depth; ++k) {
        values_[(k * width) + line] =
            Format::decode(start[(line * from.line_stride) + (k * from.depth_stride)]);
      }
    }
  });
  if (from.precision != from.dtype && from.precision != DType::float32) {
    round_in_place(values_, from.precision, piece.depth * width);
  }
}

}  // namespace pumice::PUMICE_TARGET
