// Finds the cells of points. The loops have no branches, so that the compiler vectorizes them.
#include "sparse/row_kernels.h"

namespace pumice::PUMICE_TARGET {
namespace {

constexpr std::int64_t block = 256;

template <class Real>
void append(const PointAxis& axis, std::int64_t begin, std::int64_t end, std::int64_t* keys) {
  const auto origin = static_cast<Real>(axis.origin);
  const auto size = static_cast<Real>(axis.size);
  const std::int32_t cells = axis.cells;
  for (; begin < end; begin += block, keys += block) {
    const std::int64_t count = smaller(block, end - begin);
    const Real* const points = static_cast<const Real*>(axis.first) + (begin * axis.stride);
    Real places[block];
    for (std::int64_t i = 0; i < count; ++i) {
      places[i] = place_on_axis(points[i * axis.stride], origin, size);
    }
    for (std::int64_t i = 0; i < count; ++i) {
      const auto cell = static_cast<std::int32_t>(places[i]);
      const std::int64_t key = (keys[i] * cells) + (cell < cells ? cell : 0);
      keys[i] = (keys[i] | cell | (cells - 1 - std::int64_t{cell})) < 0 ? -1 : key;
    }
  }
}

}  // namespace

void append_cells(const PointAxis& axis, std::int64_t begin, std::int64_t end, std::int64_t* keys) {
  (axis.is_double ? append<double> : append<float>)(axis, begin, end, keys);
}

}  // namespace pumice::PUMICE_TARGET
