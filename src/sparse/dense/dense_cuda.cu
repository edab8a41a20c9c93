// Copies rows on CUDA: to and from the cells of a dense tensor, and into the slots of lists. Rows
// move in the widest units that their size and alignment allow, whatever their dtype.
#include "sparse/maps/cell_table_cuda.h"
#include "sparse/row_kernels.h"
#include "sparse/threads_cuda.h"

namespace pumice::PUMICE_TARGET {
namespace {

constexpr int widest_unit = 16;

// The largest unit that divides all the addresses and sizes whose bits are given.
int unit_for(std::uintptr_t bits) {
  bits |= widest_unit;
  return static_cast<int>(bits & (~bits + 1));
}

// Calls `body(Pack<T, N>{})` with a pack of `unit` bytes. All threads take the same branch.
template <class Body>
PUMICE_DEVICE_INLINE void with_unit(int unit, const Body& body) {
  if (unit == 16) return body(Pack<std::uint64_t, 2>{});
  if (unit == 8) return body(Pack<std::uint64_t, 1>{});
  if (unit == 4) return body(Pack<std::uint32_t, 1>{});
  if (unit == 2) return body(Pack<std::uint16_t, 1>{});
  body(Pack<std::uint8_t, 1>{});
}

PUMICE_DEVICE_INLINE void copy_unit(char* to, const char* from, int unit) {
  with_unit(unit, [&]<class T, int N>(Pack<T, N>) {
    store_pack(reinterpret_cast<T*>(to), load_pack<N>(reinterpret_cast<const T*>(from)));
  });
}

__global__ void copy_slots(__grid_constant__ GridConstant<GatherJob> job, RowTeams teams,
                           int unit) {
  if (teams.is_idle()) return;
  const std::int64_t list = teams.row() / job.slots;
  const std::int64_t slot = teams.row() - (list * job.slots);
  const std::int64_t row =
      slot < job.lists.length(list) ? job.lists.first(list)[slot * job.lists.slot_stride] : -1;
  const char* const from = is_below(row, job.rows)
                               ? job.input + (row * job.bytes)
                               : job.filler + (job.filler_for_each_list ? list * job.bytes : 0);
  char* const to = job.output + (teams.row() * job.bytes);
  teams.for_each_column(
      [&](std::int64_t i) { copy_unit(to + (i * unit), from + (i * unit), unit); });
}

struct Exchange {
  TensorView dense;  // its strides count bytes, and its last axis units
  char* features;
  const std::int32_t* indices;
  std::int64_t rows;
  int unit;
  bool to_dense;
  CellRows last_rows;  // where two rows may share a cell
};

// The offset of a row's cell.
PUMICE_DEVICE_INLINE std::int64_t locate(const Exchange& job, std::int64_t row) {
  const int columns = job.dense.rank - 1;
  std::int64_t offset = 0;
  for (int column = 0; column < columns; ++column) {
    offset += job.indices[(row * columns) + column] * job.dense.strides[column];
  }
  return offset;
}

__global__ void find_last_rows(__grid_constant__ GridConstant<Exchange> job) {
  const std::int64_t row = thread_number();
  if (row >= job.rows) return;
  atomic_max(job.last_rows.insert(locate(job, row)).row, static_cast<std::int32_t>(row));
}

__global__ void exchange_rows(__grid_constant__ GridConstant<Exchange> job, RowTeams teams) {
  if (teams.is_idle()) return;
  const std::int64_t offset = locate(job, teams.row());
  if (job.last_rows.exists() && job.last_rows.find(offset) != teams.row()) return;
  const int last = job.dense.rank - 1;
  teams.for_each_column([&](std::int64_t i) {
    char* const cell = static_cast<char*>(job.dense.data) + offset + (i * job.dense.strides[last]);
    char* const feature = job.features + (((teams.row() * job.dense.sizes[last]) + i) * job.unit);
    copy_unit(job.to_dense ? cell : feature, job.to_dense ? feature : cell, job.unit);
  });
}

Exchange exchange_of(const TensorView& dense, const Buffer& features, const Buffer& indices) {
  const int last = dense.rank - 1;
  const std::int64_t row_bytes = dense.sizes[last] * size_of(dense.dtype);
  Exchange job{.dense = dense,
               .features = static_cast<char*>(features.data),
               .indices = static_cast<const std::int32_t*>(indices.data),
               .rows = indices.count / last,
               .unit = size_of(dense.dtype)};
  std::uintptr_t bits = bits_of(dense.data, features.data) | row_bytes;
  for (int d = 0; d <= last; ++d) job.dense.strides[d] *= job.unit;
  for (int d = 0; d < last; ++d) bits |= dense.sizes[d] > 1 ? job.dense.strides[d] : 0;
  if (dense.strides[last] == 1) {
    job.unit = unit_for(bits);
    job.dense.sizes[last] = row_bytes / job.unit;
    job.dense.strides[last] = job.unit;
  }
  return job;
}

void run(const Exchange& job, Stream stream) {
  const int last = job.dense.rank - 1;
  // With the channels apart, a warp takes eight rows: adjacent cells then share a sector.
  const RowTeams teams(job.rows, job.dense.sizes[last],
                       job.dense.strides[last] == job.unit ? block_threads : 4);
  launch("exchange_rows", exchange_rows, teams.shape(), stream, job, teams);
}

struct ActiveCells {
  const char* dense;
  std::int64_t cells_an_entry;  // all of them, with the channels last
  std::int64_t entry_stride;    // in bytes, like the next two
  std::int64_t cell_stride;
  std::int64_t unit_stride;
  int unit;
  std::uint64_t significant;
  std::uint8_t* active;
};

__global__ void mark_cells(ActiveCells job, RowTeams teams) {
  if (teams.is_idle()) return;
  const std::int64_t entry = teams.row() / job.cells_an_entry;
  const char* const cell = job.dense + (entry * job.entry_stride) +
                           ((teams.row() - (entry * job.cells_an_entry)) * job.cell_stride);
  std::uint64_t any = 0;
  with_unit(job.unit, [&]<class T, int N>(Pack<T, N>) {
    teams.for_each_column([&](std::int64_t i) {
      const auto pack = load_pack<N>(reinterpret_cast<const T*>(cell + (i * job.unit_stride)));
      any |= pack.values[0] | pack.values[N - 1];
    });
  });
  if ((any & job.significant) != 0) job.active[teams.row()] = 1;
}

// Of 8 bytes of elements. A float's negative zero is zero.
std::uint64_t significant_bits(DType dtype) {
  if (dtype == DType::float64) return 0x7FFFFFFFFFFFFFFFU;
  if (dtype == DType::float32) return 0x7FFFFFFF7FFFFFFFU;
  if (dtype == DType::float16 || dtype == DType::bfloat16) return 0x7FFF7FFF7FFF7FFFU;
  return ~std::uint64_t{0};
}

}  // namespace

void gather_slots(const GatherJob& job, Stream stream) {
  const int unit = unit_for(bits_of(job.input, job.filler, job.output) | job.bytes);
  const RowTeams teams(job.lists.count * job.slots, job.bytes / unit);
  launch("copy_slots", copy_slots, teams.shape(), stream, job, teams, unit);
}

void scatter_cells(const Buffer& features, const Buffer& indices, const TensorView& dense,
                   bool distinct, Scratch& scratch, Stream stream) {
  fill_zero_async(dense.data, dense.count() * size_of(dense.dtype), stream);
  Exchange job = exchange_of(dense, features, indices);
  job.to_dense = true;
  if (!distinct) {
    job.last_rows = CellRows(scratch, job.rows, stream);
    launch("find_last_rows", find_last_rows, one_thread_each(job.rows), stream, job);
  }
  run(job, stream);
}

void gather_cells(const TensorView& dense, const Buffer& indices, const Buffer& features,
                  Stream stream) {
  run(exchange_of(dense, features, indices), stream);
}

void mark_active_cells(const DenseLayout& layout, DType dtype, std::uint8_t* active,
                       Stream stream) {
  const std::int64_t cells = layout.entries * layout.cells;
  const std::int64_t cell_bytes = layout.channels * layout.element;
  const int unit =
      layout.channels_last ? unit_for(bits_of(layout.data) | cell_bytes) : size_of(dtype);
  const ActiveCells job{.dense = layout.data,
                        .cells_an_entry = layout.cells,
                        .entry_stride = layout.cells * cell_bytes,
                        .cell_stride = layout.channels_last ? cell_bytes : unit,
                        .unit_stride = unit * layout.channel_stride(),
                        .unit = unit,
                        .significant = significant_bits(dtype),
                        .active = active};
  const RowTeams teams(cells, cell_bytes / unit, layout.channels_last ? warp_size : 1);
  fill_zero_async(active, cells, stream);
  launch("mark_cells", mark_cells, teams.shape(), stream, job, teams);
}

}  // namespace pumice::PUMICE_TARGET
