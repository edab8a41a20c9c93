// Groups points into voxels, and rows into given groups, by a stable sort of their keys.
#include "sparse/maps/coordinates.h"
#include "sparse/maps/kernels.h"
#include "sparse/row_kernels.h"
#include "sparse/threads_cuda.h"

namespace pumice::PUMICE_TARGET {
namespace {

// How many of the sorted keys are less than `key`.
PUMICE_DEVICE_INLINE std::int64_t place_of(const std::int64_t* keys, std::int64_t count,
                                           std::int64_t key) {
  std::int64_t low = 0;
  while (low < count) {
    const std::int64_t middle = (low + count) / 2;
    if (keys[middle] < key) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

template <class Real>
PUMICE_DEVICE_INLINE std::int64_t key_of_point(const VoxelJob& job, std::int64_t point,
                                               std::int64_t key) {
  for (int axis = 0; axis < job.points.sizes[1]; ++axis) {
    const Real x = static_cast<const Real*>(job.points.data)[offset_of(job.points, point, axis)];
    const auto cell = static_cast<std::int32_t>(
        place_on_axis(x, static_cast<Real>(job.origin[axis]), static_cast<Real>(job.size[axis])));
    if (!is_below(cell, job.grid[1 + axis])) return job.outside;
    key = (key * job.grid[1 + axis]) + cell;
  }
  return key;
}

__global__ void key_points(__grid_constant__ GridConstant<VoxelJob> job, std::int64_t* keys,
                           VoxelReport* report) {
  const std::int64_t point = thread_number();
  const std::int64_t count = job.points.sizes[0];
  if (point >= count) return;
  const std::int64_t entry = job.batch == nullptr ? 0 : job.batch[point];
  job.members[point] = static_cast<std::int32_t>(point);
  if (is_below(entry, job.grid[0])) {
    keys[point] = job.points.dtype == DType::float64 ? key_of_point<double>(job, point, entry)
                                                     : key_of_point<float>(job, point, entry);
    return;
  }
  keys[point] = job.outside;
  if (job.batch == nullptr) return;
  atomic_max(&report->first_bad_entry_from_end, static_cast<std::int32_t>(count - point));
}

// Voxels are numbered in the order of these places. The point that opens a voxel is its earliest.
PUMICE_DEVICE_INLINE std::int64_t turn_of(const VoxelJob& job, std::int64_t place) {
  return job.in_order_of_appearance ? job.members[place] : place;
}

PUMICE_DEVICE_INLINE bool opens_voxel(const std::int64_t* keys, std::int64_t place) {
  return place == 0 || keys[place] != keys[place - 1];
}

__global__ void mark_voxels(__grid_constant__ GridConstant<VoxelJob> job, const std::int64_t* keys,
                            std::int32_t* marks) {
  const std::int64_t place = thread_number();
  if (place >= job.points.sizes[0]) return;
  marks[turn_of(job, place)] = keys[place] != job.outside && opens_voxel(keys, place) ? 1 : 0;
}

// The last point of a voxel writes its span and indices.
__global__ void write_voxels(__grid_constant__ GridConstant<VoxelJob> job, const std::int64_t* keys,
                             const std::int32_t* numbers) {
  const std::int64_t place = thread_number();
  const std::int64_t count = job.points.sizes[0];
  if (place >= count) return;
  std::int64_t key = keys[place];
  const std::int64_t start = opens_voxel(keys, place) ? place : place_of(keys, place, key);
  const std::int64_t voxel = numbers[turn_of(job, start)];
  const bool kept = key != job.outside && voxel < job.room;
  job.voxel_of_point[job.members[place]] = kept ? static_cast<std::int32_t>(voxel) : -1;
  if (!kept || (place + 1 < count && keys[place + 1] == key)) return;
  job.spans[2 * voxel] = static_cast<std::int32_t>(start);
  job.spans[(2 * voxel) + 1] = static_cast<std::int32_t>(place + 1 - start);
  const std::int64_t columns = 1 + job.points.sizes[1];
  for (std::int64_t column = columns - 1; column >= 0; --column) {
    job.indices[(voxel * columns) + column] = static_cast<std::int32_t>(key % job.grid[column]);
    key /= job.grid[column];
  }
}

__global__ void key_groups(GroupJob job, std::int64_t* keys) {
  const std::int64_t row = thread_number();
  if (row >= job.rows) return;
  const std::int64_t group = job.group_of_row[row * job.stride];
  keys[row] = is_below(group, job.groups) ? group : job.groups;
  job.members[row] = static_cast<std::int32_t>(row);
}

__global__ void find_spans(GroupJob job, const std::int64_t* keys) {
  const std::int64_t group = thread_number();
  if (group >= job.groups) return;
  const std::int64_t start = place_of(keys, job.rows, group);
  job.spans[2 * group] = static_cast<std::int32_t>(start);
  job.spans[(2 * group) + 1] =
      static_cast<std::int32_t>(place_of(keys + start, job.rows - start, group + 1));
}

}  // namespace

void find_voxels(const VoxelJob& job, VoxelReport* report, Scratch& scratch, Stream stream) {
  const std::int64_t count = job.points.sizes[0];
  const LaunchShape shape = one_thread_each(count);
  auto* const keys = scratch.take<std::int64_t>(count);
  const SortSpace space(scratch, count, true);
  std::int32_t* const numbers = space.spare.rows;
  fill_zero_async(report, sizeof *report, stream);
  launch("key_points", key_points, shape, stream, job, keys, report);
  sort_keys({.keys = keys, .rows = job.members}, space, count, job.outside, stream);
  launch("mark_voxels", mark_voxels, shape, stream, job, keys, numbers);
  prefix_sums(numbers, count, &report->voxels, scratch, stream);
  launch("write_voxels", write_voxels, shape, stream, job, keys, numbers);
}

void list_groups(const GroupJob& job, Scratch& scratch, Stream stream) {
  auto* const keys = scratch.take<std::int64_t>(job.rows);
  launch("key_groups", key_groups, one_thread_each(job.rows), stream, job, keys);
  sort_keys({.keys = keys, .rows = job.members}, SortSpace(scratch, job.rows, true), job.rows,
            job.groups, stream);
  launch("find_spans", find_spans, one_thread_each(job.groups), stream, job, keys);
}

}  // namespace pumice::PUMICE_TARGET
