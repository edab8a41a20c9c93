// Neighbour tables by merging sorted keys. A tap shifts and scales coordinates, which keeps their
// order, so one cursor finds the neighbours of a run of cells in a single sweep. Unlike a hash
// table's probes, that reads memory in order at any size.
//
// Each key that the cursor passes is compared with a whole vector of the keys that are sought, so
// no branch depends on whether a neighbour exists.
#include "simd/generic.h"
#include "sparse/maps/coordinates.h"
#include "sparse/maps/pairs.h"
#include "sparse/maps/table_jobs.h"

namespace pumice::PUMICE_TARGET {
namespace {

// Taps that differ only along the last axis have close keys, and this many share a sweep.
constexpr int sweep_taps = 3;

PUMICE_INLINE Ints load_ints(const std::int32_t* from) {
  Ints x;
  memcpy(&x, from, sizeof x);
  return x;
}

PUMICE_INLINE std::int32_t saturated(std::int64_t x) {
  return static_cast<std::int32_t>(x < INT32_MIN ? INT32_MIN : smaller(x, INT32_MAX));
}

// The coordinates that a shift leaves inside an axis.
struct Inside {
  std::int32_t least = 0;
  std::int32_t end = 0;

  static PUMICE_INLINE Inside of(std::int64_t shift, std::int64_t size) {
    return {saturated(-shift), saturated(size - shift)};
  }
  // -1 in the other lanes, and 0 in these.
  [[nodiscard]] PUMICE_INLINE Ints missing(Ints at) const {
    return select(at >= least && at < end, Ints{}, broadcast<Ints>(-1));
  }
};

template <int dimensions>
class Linker {
 public:
  Linker(const LinkJob& job, std::int64_t begin, std::int64_t end)
      : job_(job), first_column_(begin), count_(end - begin) {
    const SparseSites coarse = job.coarse;
    const SparseWindow window = job.window;
    const SparseAxes shape = job.fine.shape;
    const std::int64_t* keys = keys_of(coarse) + begin;
    for (std::int64_t i = 0; i < count_; ++i) {
      __builtin_prefetch(
          cell_of(coarse, row_at(coarse.order, begin + smaller(i + 32, count_ - 1))));
      const std::int32_t* cell = cell_of(coarse, row_at(coarse.order, begin + i));
      batch_[i] = cell[0];
      auto key = as_unsigned(cell[0]);
      for (int d = 0; d < dimensions; ++d) {
        const std::int64_t at = (cell[1 + d] * window.stride[d]) - window.padding[d];
        corners_[d][i] = saturated(at);
        key = (key * static_cast<std::uint32_t>(shape[d])) + static_cast<std::uint32_t>(at);
      }
      short_keys_[i] = as_signed(key);
      repeated_[i] = begin + i > 0 && keys[i] == keys[i - 1] ? -1 : 0;
    }
    // Vectors read past the last column.
    for (std::int64_t i = count_; i < count_ + lanes; ++i) {
      short_keys_[i] = repeated_[i] = 0;
      for (auto& axis : corners_) axis[i] = 0;
    }
  }

  void run() const {
    const SparseWindow& window = job_.window;
    for (std::int64_t tap = 0; tap < job_.taps;) {
      Sweep sweep{.lines = job_.table + (tap * job_.coarse.keys.count) + first_column_,
                  .taps = smaller(sweep_taps, window.kernel[last] - (tap % window.kernel[last]))};
      for (std::int64_t d = last, rest = tap; d >= 0; rest /= window.kernel[d--]) {
        sweep.shift[d] = rest % window.kernel[d] * window.dilation[d];
      }
      for (int d = 0; d < last; ++d) sweep.axes[d] = Inside::of(sweep.shift[d], job_.fine.shape[d]);
      for (int t = 0; t < sweep_taps; ++t) {
        sweep.last_axis[t] =
            Inside::of(sweep.shift[last] + (t * window.dilation[last]), job_.fine.shape[last]);
      }
      // Keys are compared in 32 bits, so a run must span fewer. One column always does.
      for (std::int64_t begin = 0, end = 0; begin < count_; begin = end) {
        const std::int64_t low = low_key(sweep, begin);
        for (end = count_; high_key(sweep, end - 1) - low > UINT32_MAX;) end = (begin + end) / 2;
        link(sweep, begin, end);
      }
      tap += sweep.taps;
    }
    // Even a row whose cell is repeated is its own centre.
    std::int32_t* centre = job_.table + (job_.taps / 2 * job_.coarse.keys.count);
    for (std::int64_t i = first_column_; job_.submanifold && i < first_column_ + count_; ++i) {
      centre[i] = row_at(job_.coarse.order, i);
    }
  }

 private:
  static constexpr int last = dimensions - 1;
  static constexpr std::int64_t capacity = link_tile_length + lanes;

  struct Sweep {
    std::int32_t* lines;
    std::int64_t taps;
    std::int64_t shift[dimensions];  // of its first tap
    Inside axes[dimensions];
    Inside last_axis[sweep_taps];
  };

  // How many cells of the grid come before a place, which may be outside it.
  [[nodiscard]] PUMICE_INLINE std::int64_t cells_before(const Sweep& sweep, std::int64_t column,
                                                        std::int64_t further) const {
    std::int64_t cells = batch_[column];
    bool inside = true;
    for (int d = 0; d < dimensions; ++d) {
      const std::int64_t size = job_.fine.shape[d];
      const std::int64_t at = corners_[d][column] + sweep.shift[d] + (d == last ? further : 0);
      if (inside && at >= 0 && at < size) [[likely]] {
        cells = (cells * size) + at;
        continue;
      }
      cells = (cells * size) + (inside && at > 0 ? size : 0);
      inside = false;
    }
    return cells;
  }
  // A column's neighbours have keys from the low one up to, but without, the high one.
  [[nodiscard]] PUMICE_INLINE std::int64_t low_key(const Sweep& sweep, std::int64_t column) const {
    return cells_before(sweep, column, 0);
  }
  [[nodiscard]] PUMICE_INLINE std::int64_t high_key(const Sweep& sweep, std::int64_t column) const {
    return cells_before(sweep, column, ((sweep.taps - 1) * job_.window.dilation[last]) + 1);
  }

  [[nodiscard]] std::int64_t keys_below(std::int64_t key) const {
    const std::int64_t* keys = keys_of(job_.fine);
    std::int64_t below = 0;
    for (std::int64_t left = job_.fine.keys.count; left > 0; left /= 2) {
      below += keys[below + (left / 2)] < key ? left - (left / 2) : 0;
    }
    return below;
  }

  void link(const Sweep sweep, std::int64_t begin, std::int64_t end) const {
    const std::int64_t* keys = keys_of(job_.fine);
    const std::int64_t key_count = job_.fine.keys.count;
    const Buffer order = job_.fine.order;
    const std::int64_t dilation = job_.window.dilation[last];
    std::uint32_t key_shift = 0;
    for (int d = 0; d < dimensions; ++d) {
      key_shift = static_cast<std::uint32_t>((key_shift * job_.fine.shape[d]) + sweep.shift[d]);
    }

    std::int64_t cursor = keys_below(low_key(sweep, begin));
    for (std::int64_t column = begin; column < end; column += lanes) {
      const std::int64_t width = smaller(lanes, end - column);
      const std::int64_t high = high_key(sweep, column + width - 1);
      const std::int64_t next_low = low_key(sweep, smaller(column + lanes, end - 1));
      UInts sought[sweep_taps];
      Ints found[sweep_taps];
      PUMICE_UNROLL
      for (int t = 0; t < sweep_taps; ++t) {
        sought[t] = as_unsigned(load_ints(short_keys_ + column)) +
                    static_cast<std::uint32_t>(key_shift + (t * dilation));
        found[t] = broadcast<Ints>(-1);
      }
      std::int64_t previous = -1;
      for (std::int64_t place = cursor; place < key_count && keys[place] < high; ++place) {
        const std::int64_t key = keys[place];
        cursor += key < next_low ? 1 : 0;
        // The first row of a cell stands for it.
        if (key == previous) continue;
        previous = key;
        const auto row = broadcast<Ints>(row_at(order, place));
        PUMICE_UNROLL
        for (int t = 0; t < sweep_taps; ++t) {
          found[t] = select(sought[t] == static_cast<std::uint32_t>(key), row, found[t]);
        }
      }
      store_found(sweep, found, column, width);
    }
  }

  // A place outside the grid has the key of some other cell.
  PUMICE_INLINE void store_found(const Sweep& sweep, const Ints (&found)[sweep_taps],
                                 std::int64_t column, std::int64_t width) const {
    Ints missing = load_ints(repeated_ + column);
    for (int d = 0; d < last; ++d)
      missing |= sweep.axes[d].missing(load_ints(corners_[d] + column));
    PUMICE_UNROLL
    for (int t = 0; t < sweep_taps; ++t) {
      if (t == sweep.taps) break;
      const Ints rows =
          found[t] | missing | sweep.last_axis[t].missing(load_ints(corners_[last] + column));
      std::int32_t* to = sweep.lines + (t * job_.coarse.keys.count) + column;
      if (width == lanes) {
        memcpy(to, &rows, sizeof rows);
      } else {
        std::int32_t all[lanes];
        memcpy(all, &rows, sizeof rows);
        for (std::int64_t i = 0; i < width; ++i) to[i] = all[i];
      }
    }
  }

  LinkJob job_;
  std::int64_t first_column_;
  std::int64_t count_;
  // For each column: where its first tap falls, and the low bits of the key of that place.
  std::int32_t batch_[capacity];
  std::int32_t corners_[dimensions][capacity];
  std::int32_t short_keys_[capacity];
  std::int32_t repeated_[capacity];  // -1 for the later rows of a cell, which have no neighbours
};

}  // namespace

void link_columns(const LinkJob& job, std::int64_t begin, std::int64_t end) {
  static_assert(sparse_max_dimensions == 4);
  if (job.fine.dimensions == 1) Linker<1>(job, begin, end).run();
  if (job.fine.dimensions == 2) Linker<2>(job, begin, end).run();
  if (job.fine.dimensions == 3) Linker<3>(job, begin, end).run();
  if (job.fine.dimensions == 4) Linker<4>(job, begin, end).run();
}

void reverse_line(const SparseTable& table, std::int64_t line, std::int32_t* reverse,
                  std::int64_t rows) {
  constexpr std::int64_t run = 1024;
  const std::int64_t columns = table.neighbours.count / table.taps;
  const std::int32_t* neighbours = integers(table.neighbours) + (line * columns);
  const Buffer order = table.order;
  for (std::int64_t row = 0; row < rows; ++row) reverse[row] = -1;
  for (std::int64_t begin = 0; begin < columns; begin += run) {
    Pairs<run> pairs;
    pairs.append(neighbours + begin, smaller(run, columns - begin), begin, rows);
    for (std::int64_t i = 0, count = pairs.count; i < count; ++i) {
      reverse[pairs.rows[i]] = row_at(order, pairs.columns[i]);
    }
  }
}

}  // namespace pumice::PUMICE_TARGET
