// The row-wise driver on CUDA, where part of a warp, a warp or a block takes a row or a piece of
// one. driver.h documents it.
#pragma once

#include "rows/fragment.h"
#include "rows/row_set.h"
#include "rows/team.h"
#include "simd/math.h"

namespace pumice::PUMICE_TARGET {

using Lanes = float;

template <int pack>
class RowTile {
 public:
  using Values = RowFragment<pack>;

  PUMICE_DEVICE_INLINE RowTile(std::int64_t first, Columns<pack> columns)
      : first_(first), columns_(columns) {}

  [[nodiscard]] PUMICE_DEVICE_INLINE std::int64_t first() const { return first_; }
  [[nodiscard]] PUMICE_DEVICE_INLINE int width() const { return columns_.width; }

  template <class Body>
  static PUMICE_DEVICE_INLINE void each(const Body& body) {
    PUMICE_UNROLL
    for (int i = 0; i < Values::held; ++i) body(i);
  }

  [[nodiscard]] PUMICE_DEVICE_INLINE std::int32_t column(int i) const {
    return as_signed(columns_.of(i));
  }

  [[nodiscard]] PUMICE_DEVICE_INLINE float inside(int i, float value, float beyond) const {
    return columns_.has(i) ? value : beyond;
  }

  static PUMICE_DEVICE_INLINE Values fill(float value) {
    Values values;
    values.fill(value);
    return values;
  }

  [[nodiscard]] PUMICE_DEVICE_INLINE Values load(const rows::Operand& from) const {
    Values values;
    values.request(from, first_, columns_);
    values.decode(from.dtype);
    return values;
  }

  [[nodiscard]] PUMICE_DEVICE_INLINE Values load_swapped(const rows::Operand& from) const {
    if constexpr (pack == 1) {
      // A team has an even number of members, so these are the neighbour's columns.
      return RowTile(first_, {columns_.member ^ 1, columns_.members, columns_.width}).load(from);
    } else {
      const Values values = load(from);
      Values swapped;
      each([&](int i) { swapped[i] = values[i ^ 1]; });
      return swapped;
    }
  }

  PUMICE_DEVICE_INLINE void store(const rows::Operand& to, const Values& values) const {
    values.store(to, first_, columns_);
  }

  // The next row is another team's, which is already reading it.
  static PUMICE_DEVICE_INLINE void prefetch(const rows::Operand& /*operand*/,
                                            std::int64_t /*bytes*/) {}

 private:
  std::int64_t first_;
  Columns<pack> columns_;
};

// A team past the last row is not `active`: it sweeps nothing, but joins in its warp's shuffles.
template <int pack>
class RowTeam {
 public:
  PUMICE_DEVICE_INLINE RowTeam(Team& team, bool active) : team_(&team), active_(active) {}

  [[nodiscard]] PUMICE_DEVICE_INLINE bool leads() const { return active_ && team_->member() == 0; }

  template <class Body>
  PUMICE_DEVICE_INLINE void sweep(std::int64_t width, const Body& body) const {
    const int tile_width = team_->size() * held_with(pack);
    PUMICE_NO_UNROLL
    for (std::int64_t first = 0; active_ && first < width; first += tile_width) {
      const auto columns = static_cast<int>(smaller(width - first, tile_width));
      body(RowTile<pack>(first, {team_->member(), team_->size(), columns}));
    }
  }

  template <class Body>
  PUMICE_DEVICE_INLINE Sums<float> sum(std::int64_t width, const Body& body) {
    Sums<float> sums{};
    sweep(width, [&](RowTile<pack> tile) { sums += body(tile); });
    return team_->sum(sums);
  }

  template <class Body>
  PUMICE_DEVICE_INLINE float maximum(std::int64_t width, const Body& body) {
    float top = -infinity;
    sweep(width, [&](RowTile<pack> tile) { top = max(body(tile), top); });
    return team_->maximum(top);
  }

 private:
  Team* team_;
  bool active_;
};

// This leaves a thread all the registers that it can name.
constexpr int row_block_threads = 256;

// A block holds one team, or several that are no wider than a warp. Each row has `pieces` pieces.
template <class Formula, int pack>
__global__ void __launch_bounds__(row_block_threads, 1)
    run_pieces(__grid_constant__ GridConstant<rows::RowSet> set,
               __grid_constant__ GridConstant<Formula> formula, int members, std::int64_t pieces) {
  using Piece = rows::RowPiece<Formula::operands>;
  Team team(members);
  const std::int64_t count = set.count * pieces;
  const std::int64_t step = std::int64_t{gridDim.x} * team.count();
  for (auto first = std::int64_t{blockIdx.x} * team.count(); first < count; first += step) {
    RowTeam<pack> row_team(team, first + team.index() < count);
    const std::int64_t index = smaller(first + team.index(), count - 1);
    if constexpr (Formula::element_wise) {
      const std::int64_t length = std::int64_t{members} * held_with(pack);
      formula(row_team, Piece(set, index / pieces).piece(index % pieces * length, length));
    } else {
      formula(row_team, Piece(set, index));
    }
  }
}

inline bool is_aligned_to(int pack, const rows::RowSet& set, std::int64_t cut) {
  bool aligned = (set.width | cut) % pack == 0;
  for (int k = 0; k < rows::RowSet::max_operands; ++k) {
    auto bytes = reinterpret_cast<std::uintptr_t>(set.operands[k].data);
    for (int d = 0; d < set.rank; ++d) bytes |= static_cast<std::uintptr_t>(set.steps[k][d]);
    aligned = aligned && bytes % static_cast<unsigned>(pack * set.operands[k].element_size()) == 0;
  }
  return aligned;
}

template <class Formula>
void for_each_row(const char* name, const rows::RowSet& set, const Formula& formula, Stream stream,
                  std::int64_t cut = 0) {
  constexpr int pack = pack_of(Layout::mixed);
  const bool packed = is_aligned_to(pack, set, cut);
  const int held = held_with(packed ? pack : 1);
  const std::int64_t swept = cut > 0 ? cut : set.width;
  // Four packs of 16-bit values fill a sector of memory.
  const int members =
      max(team_size(smaller(swept, std::int64_t{row_block_threads} * held), held), 4);
  const std::int64_t pieces =
      Formula::element_wise ? ceil_div(set.width, std::int64_t{members} * held) : 1;
  const int threads = members > warp_size ? members : 4 * warp_size;
  const LaunchShape shape{
      .blocks = smaller(ceil_div(set.count * pieces, threads / members), max_blocks),
      .threads = threads,
      .shared_bytes = Team::scratch_bytes};
  launch(name, packed ? run_pieces<Formula, pack> : run_pieces<Formula, 1>, shape, stream, set,
         formula, members, pieces);
}

}  // namespace pumice::PUMICE_TARGET
