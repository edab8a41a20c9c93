// The transposed map is the same rotation, with each sine exchanged for its partner's and negated.
#include "ops/rope/kernels.h"
#include "rows/driver.h"

namespace pumice::PUMICE_TARGET {
namespace {

template <bool interleaved>
struct Rotate {
  static constexpr int operands = 4;
  static constexpr bool element_wise = false;
  static constexpr int input = 0;
  static constexpr int cosines = 1;
  static constexpr int sines = 2;
  static constexpr int output = 3;
  using Piece = rows::RowPiece<operands>;

  Rotation rotation;

  template <class Team>
  PUMICE_DEVICE_INLINE void operator()(Team& team, const Piece& row) const {
    if constexpr (interleaved) {
      team.sweep(rotation.turned, [&](auto tile) { turn_neighbours(tile, row); });
    } else {
      const std::int64_t half = rotation.turned / 2;
      team.sweep(half, [&](auto tile) {
        turn_half(tile, row, 0, half, -sign());
        turn_half(tile, row, half, 0, sign());
      });
    }
    team.sweep(row.width - rotation.turned, [&](auto tile) {
      tile.store(row[output].from(rotation.turned), tile.load(row[input].from(rotation.turned)));
    });
  }

  // Of the sine in the second feature of a pair.
  [[nodiscard]] PUMICE_DEVICE_INLINE float sign() const { return rotation.transposed ? -1 : 1; }

  // Of the half that starts at `own`.
  template <class Tile>
  PUMICE_DEVICE_INLINE void turn_half(const Tile& tile, const Piece& row, std::int64_t own,
                                      std::int64_t other, float sine_sign) const {
    auto values = tile.load(row[input].from(other));
    const auto sine = tile.load(row[sines].from(rotation.transposed ? other : own));
    tile.each([&](int i) { values[i] *= sine[i] * sine_sign; });
    add_cosine_term(tile, row, own, values);
  }

  template <class Tile>
  PUMICE_DEVICE_INLINE void turn_neighbours(const Tile& tile, const Piece& row) const {
    auto values = tile.load_swapped(row[input]);
    const auto sine = rotation.transposed ? tile.load_swapped(row[sines]) : tile.load(row[sines]);
    const auto second = broadcast<Lanes>(sign());
    tile.each(
        [&](int i) { values[i] *= sine[i] * select((tile.column(i) & 1) == 0, -second, second); });
    add_cosine_term(tile, row, 0, values);
  }

  // Completes and stores the features from `first` on.
  template <class Tile, class Values>
  static PUMICE_DEVICE_INLINE void add_cosine_term(const Tile& tile, const Piece& row,
                                                   std::int64_t first, Values& values) {
    const Values x = tile.load(row[input].from(first));
    const Values cosine = tile.load(row[cosines].from(first));
    tile.each([&](int i) { values[i] = fma(x[i], cosine[i], values[i]); });
    tile.store(row[output].from(first), values);
  }
};

}  // namespace

void run_rope(const rows::RowSet& set, Rotation rotation, Stream stream) {
  if (rotation.interleaved) {
    for_each_row("rope", set, Rotate<true>{rotation}, stream, rotation.turned);
  } else {
    for_each_row("rope", set, Rotate<false>{rotation}, stream, rotation.turned / 2);
  }
}

}  // namespace pumice::PUMICE_TARGET
