// What the CPU and CUDA kernels share.
#pragma once

#include "formats/fp8.h"
#include "fp8/jobs.h"

namespace pumice::PUMICE_TARGET {

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visit>
PUMICE_INLINE auto with_scaled_format(ScaledFormat format, Visit&& visit) {
  if (format == ScaledFormat::e4m3) return visit(E4M3{});
  if (format == ScaledFormat::e5m2) return visit(E5M2{});
  return visit(ScaledFloat16{});
}

// The bits of the amax that delayed scaling uses, or zero while the history is filling.
PUMICE_INLINE std::int32_t delayed_amax_bits(const CastJob& job) {
  std::int32_t largest = 0;
  bool full = true;
  for (std::int64_t i = 0; i < job.window; ++i) {
    const std::int32_t bits = magnitude_bits(job.history[i]);
    largest = max(largest, bits);
    full = full && bits != 0;
  }
  return full ? largest : 0;
}

PUMICE_INLINE void push_amax(float* history, std::int64_t window, float amax) {
  const bool restarts = is_non_finite(amax);
  for (std::int64_t i = window - 1; i >= 0; --i) {
    const float newer = i == 0 ? amax : history[i - 1];
    history[i] = restarts ? 0.0F : newer;
  }
}

// A rectangle of a matrix.
struct CastTile {
  std::int64_t row = 0;
  std::int64_t column = 0;
  int rows = 0;
  int columns = 0;
};

// An empty matrix still has tiles, since its scales must be written.
struct CastTiling {
  int rows = 0;
  int columns = 0;

  [[nodiscard]] PUMICE_INLINE std::int64_t across(const EncodedMatrix& matrix) const {
    return matrix.width == 0 ? 1 : ceil_div(matrix.width, columns);
  }
  [[nodiscard]] PUMICE_INLINE std::int64_t count(const EncodedMatrix& matrix) const {
    return across(matrix) * (matrix.rows == 0 ? 1 : ceil_div(matrix.rows, rows));
  }
  [[nodiscard]] PUMICE_INLINE CastTile at(const EncodedMatrix& matrix, std::int64_t down,
                                          std::int64_t along) const {
    const std::int64_t row = down * rows;
    const std::int64_t column = along * columns;
    return {row, column, static_cast<int>(smaller(rows, matrix.rows - row)),
            static_cast<int>(smaller(columns, matrix.width - column))};
  }
};

}  // namespace pumice::PUMICE_TARGET
