// Groups points into voxels by sorting their cells' keys, so that memory follows the number of
// points and not the grid.
#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "core/checks.h"
#include "pumice/error.h"
#include "sparse/maps/coordinates.h"
#include "sparse/ranges.h"
#include "sparse/row_checks.h"
#include "sparse/row_keys.h"

namespace pumice {
namespace {

[[noreturn]] void refuse_number(std::string_view op, std::string_view argument, std::int64_t least,
                                std::int64_t limit, std::int64_t number, std::int64_t row) {
  throw ArgumentError(op, argument,
                      "at least " + std::to_string(least) + " and below " + std::to_string(limit),
                      std::to_string(number) + " in row " + std::to_string(row));
}

void check_grid(std::string_view op, const Voxelize& arguments) {
  const TensorView& points = arguments.points;
  if (points.dtype != DType::float32 && points.dtype != DType::float64) {
    throw ArgumentError(op, "points", "float32 or float64", to_string(points.dtype));
  }
  const std::int64_t axes = std::ssize(arguments.size);
  if (points.rank != 2 || points.sizes[1] != axes) {
    throw ArgumentError(op, "points", "of shape [points, " + std::to_string(axes) + "]",
                        to_string(points.shape()));
  }
  if (std::ssize(arguments.origin) != axes || std::ssize(arguments.grid) != 1 + axes) {
    throw ArgumentError(op, "the origin and the grid", "of " + std::to_string(axes) + " axes",
                        "another number");
  }
  const auto rounded = [&](double x) {
    return points.dtype == DType::float32 ? static_cast<float>(x) : x;
  };
  for (std::int64_t axis = 0; axis < axes; ++axis) {
    const double size = arguments.size[axis];
    if (!std::isfinite(rounded(size)) || rounded(size) <= 0) {
      throw ArgumentError(op, "the voxel size", "positive and finite", number_text(size));
    }
    if (!std::isfinite(rounded(arguments.origin[axis]))) {
      throw ArgumentError(op, "the origin", "finite", number_text(arguments.origin[axis]));
    }
  }
}

void check(std::string_view op, const Voxelize& arguments, const Target& target) {
  check_grid(op, arguments);
  const Device device = arguments.points.device;
  const std::int64_t count = arguments.points.sizes[0];
  const std::int64_t room = arguments.spans.count / 2;
  check_row_count(op, count, "points");
  check_buffer(op, "voxel_of_point", arguments.voxel_of_point, DType::int32, count, device);
  check_buffer(op, "members", arguments.members, DType::int32, count, device);
  check_buffer(op, "spans", arguments.spans, DType::int32, 2 * room, device);
  check_buffer(op, "indices", arguments.indices, DType::int32, room * std::ssize(arguments.grid),
               device);
  if (!arguments.batch.present()) return;
  check_buffer(op, "batch", arguments.batch, DType::int64, count, device);
  if (target.is_device()) return;
  const auto* const batch = static_cast<const std::int64_t*>(arguments.batch.data);
  for (std::int64_t i = 0; i < count; ++i) {
    if (batch[i] < 0 || batch[i] >= arguments.grid[0]) {
      refuse_number(op, "batch", 0, arguments.grid[0], batch[i], i);
    }
  }
}

// A point in no voxel gets the key `outside`.
RowKeys keys_of_points(Backend backend, const Voxelize& arguments, std::int64_t outside) {
  const TensorView& points = arguments.points;
  const auto* const batch = static_cast<const std::int64_t*>(arguments.batch.data);
  RowKeys rows(points.sizes[0]);
  parallel_ranges(points.sizes[0], [&](std::int64_t begin, std::int64_t end) {
    std::array<std::int64_t, range_length> keys{};
    if (batch) std::copy(batch + begin, batch + end, keys.begin());
    for (std::int64_t axis = 0; axis < points.sizes[1]; ++axis) {
      const std::int64_t offset = axis * points.strides[1] * size_of(points.dtype);
      const PointAxis coordinates{.first = static_cast<const char*>(points.data) + offset,
                                  .stride = points.strides[0],
                                  .is_double = points.dtype == DType::float64,
                                  .origin = arguments.origin[axis],
                                  .size = arguments.size[axis],
                                  .cells = static_cast<std::int32_t>(arguments.grid[1 + axis])};
      PUMICE_CPU_KERNEL(backend, append_cells)(coordinates, begin, end, keys.data());
    }
    for (std::int64_t i = begin; i < end; ++i) {
      const std::int64_t key = keys[i - begin];
      rows.set(i, key < 0 ? outside : key);
    }
  });
  return rows;
}

// Counts the i in [0, count) for which `chosen(i)`, and calls `visit(i, how many came before)`.
template <class Chosen, class Visit>
std::int32_t number_chosen(std::int64_t count, const Chosen& chosen, const Visit& visit) {
  std::vector<std::int32_t> before(ceil_div(count, range_length) + 1);
  parallel_ranges(count, [&](std::int64_t begin, std::int64_t end) {
    std::int32_t found = 0;
    for (std::int64_t i = begin; i < end; ++i) found += chosen(i) ? 1 : 0;
    before[(begin / range_length) + 1] = found;
  });
  std::partial_sum(before.begin(), before.end(), before.begin());
  parallel_ranges(count, [&](std::int64_t begin, std::int64_t end) {
    std::int32_t next = before[begin / range_length];
    for (std::int64_t i = begin; i < end; ++i) {
      if (chosen(i)) visit(i, next++);
    }
  });
  return before.back();
}

VoxelJob job_of(std::string_view op, const Voxelize& arguments, std::int64_t outside) {
  if (arguments.size.size() > VoxelJob::most_axes) {
    throw ArgumentError(op, "points",
                        "of at most " + std::to_string(VoxelJob::most_axes) + " axes on CUDA",
                        std::to_string(arguments.size.size()));
  }
  VoxelJob job{.points = arguments.points,
               .batch = static_cast<const std::int64_t*>(arguments.batch.data),
               .outside = outside,
               .room = arguments.spans.count / 2,
               .in_order_of_appearance = arguments.in_order_of_appearance,
               .voxel_of_point = integers(arguments.voxel_of_point),
               .members = integers(arguments.members),
               .spans = integers(arguments.spans),
               .indices = integers(arguments.indices)};
  std::ranges::copy(arguments.origin, job.origin);
  std::ranges::copy(arguments.size, job.size);
  std::ranges::copy(arguments.grid, job.grid);
  return job;
}

// The batch entries are checked on the way, so that their check and the count share one wait.
std::int64_t voxelize_on_device(std::string_view op, const Target& target, const VoxelJob& job,
                                Scratch& scratch) {
  auto* const pending = scratch.take<VoxelReport>(1);
  PUMICE_DEVICE_KERNEL(target.backend, find_voxels)(job, pending, scratch, target.stream);
  const VoxelReport report = target.read(pending);
  if (report.first_bad_entry_from_end != 0) {
    const std::int64_t point = job.points.sizes[0] - report.first_bad_entry_from_end;
    refuse_number(op, "batch", 0, job.grid[0], target.read(job.batch + point), point);
  }
  return smaller(job.room, report.voxels);
}

}  // namespace

std::int64_t voxelize(std::string_view op, const Voxelize& arguments, const SparseCall& call) {
  const Target target(op, arguments.points.device, call.stream);
  check(op, arguments, target);
  const std::int64_t outside = checked_volume(op, arguments.grid);
  if (target.is_device()) {
    return voxelize_on_device(op, target, job_of(op, arguments, outside), call.scratch);
  }
  const std::int64_t count = arguments.points.sizes[0];
  const std::int64_t room = arguments.spans.count / 2;
  const std::int64_t columns = std::ssize(arguments.grid);
  std::int32_t* const voxel_of = integers(arguments.voxel_of_point);
  std::int32_t* const members = integers(arguments.members);

  RowKeys rows = keys_of_points(target.backend, arguments, outside);
  rows.sort(outside);
  const std::int64_t inside = rows.place_of(outside);
  parallel_ranges(count, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) members[i] = rows.row(i);
    std::fill(voxel_of + begin, voxel_of + end, -1);
  });

  const auto opens_voxel = [&](std::int64_t i) { return i == 0 || rows.key(i) != rows.key(i - 1); };
  const auto write_voxel = [&](std::int64_t start, std::int64_t voxel) {
    if (voxel >= room) return;
    std::int64_t key = rows.key(start);
    std::int64_t end = start;
    for (; end < inside && rows.key(end) == key; ++end) voxel_of[members[end]] = voxel;
    integers(arguments.spans)[2 * voxel] = start;
    integers(arguments.spans)[(2 * voxel) + 1] = end - start;
    for (std::int64_t column = columns - 1; column >= 0; --column) {
      integers(arguments.indices)[(voxel * columns) + column] = key % arguments.grid[column];
      key /= arguments.grid[column];
    }
  };
  if (!arguments.in_order_of_appearance) {
    return smaller(room, number_chosen(inside, opens_voxel, write_voxel));
  }
  // The sort is stable, so the point that opens a voxel is its earliest.
  std::vector<std::int32_t> starts(count, -1);
  parallel_ranges(inside, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) starts[members[i]] = opens_voxel(i) ? i : -1;
  });
  const std::int64_t voxels = number_chosen(
      count, [&](std::int64_t point) { return starts[point] >= 0; },
      [&](std::int64_t point, std::int64_t voxel) { write_voxel(starts[point], voxel); });
  return smaller(room, voxels);
}

void group_rows(std::string_view op, const TensorView& group_of_row, const Buffer& members,
                const Buffer& spans, const SparseCall& call) {
  const Device device = group_of_row.device;
  const Target target(op, device, call.stream);
  if (group_of_row.dtype != DType::int32 || group_of_row.rank != 1) {
    throw ArgumentError(op, "the rows' groups", "an int32 vector", to_string(group_of_row.dtype));
  }
  const std::int64_t count = group_of_row.sizes[0];
  const std::int64_t groups = spans.count / 2;
  check_row_count(op, count, "the rows' groups");
  check_buffer(op, "members", members, DType::int32, count, device);
  check_buffer(op, "spans", spans, DType::int32, 2 * groups, device);

  const auto* const numbers = static_cast<const std::int32_t*>(group_of_row.data);
  const std::int64_t stride = group_of_row.strides[0];
  if (!target.is_device() || !call.trusted) {
    const HostIntegers on_host(target, numbers, count, stride);
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t group = on_host[i];
      if (group < -1 || group >= groups) refuse_number(op, "a row's group", -1, groups, group, i);
    }
  }
  if (target.is_device()) {
    const GroupJob job{.group_of_row = numbers,
                       .stride = stride,
                       .rows = count,
                       .groups = groups,
                       .members = integers(members),
                       .spans = integers(spans)};
    PUMICE_DEVICE_KERNEL(target.backend, list_groups)(job, call.scratch, call.stream);
    return;
  }

  RowKeys rows(count);
  parallel_ranges(count, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      rows.set(i, numbers[i * stride] < 0 ? groups : numbers[i * stride]);
    }
  });
  rows.sort(groups);
  parallel_ranges(count, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) integers(members)[i] = rows.row(i);
  });
  parallel_ranges(groups, [&](std::int64_t begin, std::int64_t end) {
    std::int64_t next = rows.place_of(begin);
    for (std::int64_t group = begin; group < end; ++group) {
      const std::int64_t start = next;
      while (next < count && rows.key(next) == group) ++next;
      integers(spans)[2 * group] = start;
      integers(spans)[(2 * group) + 1] = next - start;
    }
  });
}

}  // namespace pumice
