// Both passes take one exp an element. Measuring sweeps a row twice, the second time in cache.
#include "ops/cross_entropy/kernels.h"
#include "rows/driver.h"

namespace pumice::PUMICE_TARGET {
namespace {

using cross_entropy::class_weight;
using cross_entropy::logits;
using cross_entropy::Slice;

// The soft cap, which must be positive, of a scaled logit.
template <class F>
PUMICE_INLINE Tangent<F> soft_cap(const Slice& slice, F scaled) {
  const F bounded = tanh(scaled * slice.inverse_cap);
  return {bounded * slice.cap, fma(-bounded, bounded, broadcast<F>(1.0F))};
}

PUMICE_INLINE float capped(const Slice& slice, float scaled) {
  return slice.cap > 0 ? soft_cap(slice, scaled).value : scaled;
}

// The column of a token's target in the slice, or a negative number if it comes earlier.
PUMICE_INLINE std::int64_t target_column(const Slice& slice, std::int64_t token) {
  const std::int64_t target = slice.targets[token];
  return target < 0 ? -1 : target - slice.first_word;
}

// What is subtracted before exp. Where every word is masked, the maximum would give NaN.
PUMICE_INLINE float shift_for(float maximum) { return maximum == -infinity ? 0 : maximum; }

template <class Tile>
PUMICE_DEVICE_INLINE auto load_weights(const Tile& tile, const rows::Operand& weights) {
  return weights.data != nullptr ? tile.load(weights) : tile.fill(1);
}

struct Measure {
  static constexpr int operands = 2;
  static constexpr bool element_wise = false;

  Slice slice;
  std::int64_t row_bytes;

  template <class Team>
  PUMICE_DEVICE_INLINE void operator()(Team& team, const rows::RowPiece<operands>& row) const {
    // The cap keeps the order of the logits, so only the largest needs it here.
    const float maximum = capped(slice, team.maximum(row.width, [&](auto tile) {
      const auto values = tile.load(row[logits]);
      auto top = broadcast<Lanes>(-infinity);
      tile.each([&](int i) { top = max(tile.inside(i, values[i] * slice.scale, -infinity), top); });
      return top;
    }));
    const float shift = shift_for(maximum);
    const Sums<float> sums = team.sum(row.width, [&](auto tile) {
      tile.prefetch(row[logits], row_bytes);
      auto z = tile.load(row[logits]);
      tile.each([&](int i) { z[i] *= slice.scale; });
      if (slice.cap > 0) tile.each([&](int i) { z[i] = soft_cap(slice, z[i]).value; });
      const auto weights = load_weights(tile, row[class_weight]);
      // Past the end, z is zero.
      Sums<Lanes> part{};
      tile.each([&](int i) { part.product = fma(weights[i], z[i], part.product); });
      tile.each([&](int i) { part.plain += tile.inside(i, exp(z[i] - shift), 0); });
      return part;
    });
    if (team.leads()) record(row, maximum, sums);
  }

  PUMICE_DEVICE_INLINE void record(const rows::RowPiece<operands>& row, float maximum,
                                   Sums<float> sums) const {
    cross_entropy::Statistics all{-infinity, 0, 0, 0};
    if (slice.first_word > 0) all = slice.statistics[row.index];
    const float larger = max(all.maximum, maximum);
    const float shift = shift_for(larger);
    all.sum = fma(all.sum, exp(all.maximum - shift), sums.plain * exp(maximum - shift));
    all.maximum = larger;
    all.weighted_sum += sums.product;
    if (const std::int64_t at = target_column(slice, row.index); at >= 0 && at < row.width) {
      all.at_target = capped(slice, element_of(row[logits], at) * slice.scale);
    }
    slice.statistics[row.index] = all;
  }
};

struct Gradient {
  static constexpr int operands = 3;
  static constexpr bool element_wise = true;

  Slice slice;
  const cross_entropy::Factors* factors;

  template <class Team>
  PUMICE_DEVICE_INLINE void operator()(Team& team, const rows::RowPiece<operands>& row) const {
    const cross_entropy::Factors given = factors[row.index];
    if (given.softmax == 0 && given.target == 0 && given.smoothing == 0) {
      team.sweep(row.width, [&](auto tile) { tile.store(row[cross_entropy::grad], tile.fill(0)); });
      return;
    }
    const float maximum = slice.statistics[row.index].maximum;
    const float on_exp = given.softmax * slice.scale / slice.statistics[row.index].sum;
    const float on_target = given.target * slice.scale;
    const float on_weight = given.smoothing * slice.scale;
    const std::int64_t target = target_column(slice, row.index);

    team.sweep(row.width, [&](auto tile) {
      auto values = tile.load(row[logits]);
      tile.each([&](int i) { values[i] *= slice.scale; });
      auto slopes = tile.fill(1);
      if (slice.cap > 0) {
        tile.each([&](int i) {
          const Tangent<Lanes> z = soft_cap(slice, values[i]);
          values[i] = z.value;
          slopes[i] = z.slope;
        });
      }
      tile.each([&](int i) { values[i] = exp(values[i] - maximum) * on_exp; });
      if (const std::int64_t first = row.first_column + tile.first();
          target >= first && target < first + tile.width()) {
        const auto at = static_cast<std::int32_t>(target - first);
        tile.each([&](int i) {
          values[i] = select(tile.column(i) == at, values[i] - on_target, values[i]);
        });
      }
      if (on_weight != 0) {
        const auto weights = load_weights(tile, row[class_weight]);
        tile.each([&](int i) { values[i] -= weights[i] * on_weight; });
      }
      if (slice.cap > 0) tile.each([&](int i) { values[i] *= slopes[i]; });
      tile.store(row[cross_entropy::grad], values);
    });
  }
};

}  // namespace

void run_cross_entropy_measure(const rows::RowSet& set, const Slice& slice, Stream stream) {
  for_each_row("cross_entropy_measure", set, Measure{slice, set.steps[logits][0]}, stream);
}

void run_cross_entropy_gradient(const rows::RowSet& set, const Slice& slice,
                                const cross_entropy::Factors* factors, Stream stream) {
  for_each_row("cross_entropy_gradient", set, Gradient{slice, factors}, stream);
}

}  // namespace pumice::PUMICE_TARGET
