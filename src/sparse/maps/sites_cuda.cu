// Between coordinates and sorted keys on CUDA, and the cells that a layer reaches.
#include "sparse/maps/cell_table_cuda.h"
#include "sparse/maps/coordinates.h"
#include "sparse/threads_cuda.h"

namespace pumice::PUMICE_TARGET {
namespace {

__global__ void encode_rows(__grid_constant__ GridConstant<SparseIndex> index, MapReport* report) {
  const std::int64_t row = thread_number();
  const std::int64_t rows = index.sites.keys.count;
  if (row >= rows || encode_row(index.indices, index.sites, row)) return;
  atomic_max(&report->first_outside_from_end, static_cast<std::int32_t>(rows - row));
}

// The sort is stable, so it has moved nothing if the rows were sorted.
__global__ void inspect_keys(KeyedRows sorted, std::int64_t rows, MapReport* report) {
  const std::int64_t place = thread_number();
  const bool moved = place < rows && sorted.rows[place] != place;
  if (warp_any(moved) && lane_index() == 0) report->unsorted = 1;
  if (place + 1 >= rows || sorted.keys[place] != sorted.keys[place + 1]) return;
  atomic_add(&report->duplicates, 1);
  atomic_max(&report->first_duplicate_from_end, static_cast<std::int32_t>(rows - place));
}

__global__ void compare_rows(__grid_constant__ GridConstant<TensorView> indices,
                             __grid_constant__ GridConstant<SparseSites> sites) {
  const std::int64_t row = thread_number();
  bool differs = false;
  for (int column = 0; row < sites.keys.count && column <= sites.dimensions; ++column) {
    differs |= coordinate(indices, row, column) != cell_of(sites, row)[column];
  }
  if (warp_any(differs) && lane_index() == 0) {
    fail_on_device(
        "SparseTensor: indices were overwritten in a way that torch does not record, such as "
        "through .data; write to the tensor itself, or use a new one");
  }
}

__global__ void decode_rows(__grid_constant__ GridConstant<SparseSites> sites) {
  if (thread_number() < sites.keys.count) decode_row(sites, thread_number());
}

// The coordinate that `from` reaches by its `candidate`th tap along an axis, or a negative number.
PUMICE_DEVICE_INLINE std::int64_t reach(const SparseSpread& spread, const Candidates& candidates,
                                        int axis, std::int64_t from, std::int64_t candidate) {
  const std::int64_t padding = spread.window.padding[axis];
  const std::int64_t dilation = spread.window.dilation[axis];
  const auto stride = static_cast<std::uint32_t>(spread.window.stride[axis]);
  if (spread.transposed) return (from * stride) - padding + (candidate * dilation);
  // In each period, at most one tap lands on a multiple of the stride.
  const std::int64_t first = candidate * candidates.period[axis];
  const std::int64_t end = smaller(first + candidates.period[axis], spread.window.kernel[axis]);
  for (std::int64_t tap = first; tap < end; ++tap) {
    const std::int64_t scaled = from + padding - (tap * dilation);  // below 2^32
    const std::uint32_t to = static_cast<std::uint32_t>(scaled) / stride;
    if (std::int64_t{to} * stride == scaled) return to;
  }
  return -1;
}

// The input may not be validated yet, so a row outside the grid must do no harm.
__global__ void insert_cells(__grid_constant__ GridConstant<SparseSpread> spread,
                             __grid_constant__ GridConstant<Candidates> candidates, CellSet cells,
                             std::int64_t* keys, std::int64_t* count) {
  if (thread_number() >= spread.input.keys.count) return;
  const std::int32_t* const cell = cell_of(spread.input, thread_number());
  for (unsigned candidate = blockIdx.y; candidate < candidates.total; candidate += gridDim.y) {
    std::int64_t key = cell[0];
    bool inside = is_below(key, spread.input.batch_size);
    unsigned rest = candidate;
    for (int d = 0; inside && d < spread.input.dimensions; ++d) {
      const auto choices = static_cast<unsigned>(candidates.count[d]);
      const std::int64_t to = reach(spread, candidates, d, cell[1 + d], rest % choices);
      rest /= choices;
      inside = is_below(to, spread.output_shape[d]);
      if (inside) key = (key * spread.output_shape[d]) + to;
    }
    if (inside && cells.insert(key).is_new) keys[atomic_add(count, 1)] = key;
  }
}

}  // namespace

void index_sites(const SparseIndex& index, std::int64_t cells, const IndexSpace& space,
                 Stream stream) {
  const std::int64_t rows = index.sites.keys.count;
  const KeyedRows keyed{.keys = keys_of(index.sites), .rows = integers(index.sites.order)};
  fill_zero_async(space.report, sizeof(MapReport), stream);
  launch("encode_rows", encode_rows, one_thread_each(rows), stream, index, space.report);
  sort_keys(keyed, space.sort, rows, cells - 1, stream);
  launch("inspect_keys", inspect_keys, one_thread_each(rows), stream, keyed, rows, space.report);
}

void compare_sites(const TensorView& indices, const SparseSites& sites, Stream stream) {
  launch("compare_rows", compare_rows, one_thread_each(sites.keys.count), stream, indices, sites);
}

void decode_sites(const SparseSites& sites, Stream stream) {
  launch("decode_rows", decode_rows, one_thread_each(sites.keys.count), stream, sites);
}

void collect_cells(const SparseSpread& spread, const Candidates& candidates,
                   const SpreadSpace& space, std::int64_t* count, Stream stream) {
  const CellSet cells(space.slots, space.slot_count, stream);
  launch("insert_cells", insert_cells, one_thread_each(spread.input.keys.count, candidates.total),
         stream, spread, candidates, cells, space.keys, count);
}

}  // namespace pumice::PUMICE_TARGET
