// Groups points into voxels by sorting their cells' keys, so that memory follows the number of
// points and not the grid.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "core/checks.h"
#include "core/huge_pages.h"
#include "pumice/error.h"
#include "sparse/backend.h"
#include "sparse/ranges.h"
#include "sparse/row_checks.h"
#include "sparse/row_keys.h"

namespace pumice {
namespace {

std::int32_t* integers(const Buffer& buffer) { return static_cast<std::int32_t*>(buffer.data); }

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

void check(std::string_view op, const Voxelize& arguments) {
  check_grid(op, arguments);
  const Device device = arguments.points.device;
  const std::int64_t count = arguments.points.sizes[0];
  const std::int64_t room = arguments.spans.count / 2;
  check_row_count(op, "points", count);
  check_buffer(op, "voxel_of_point", arguments.voxel_of_point, DType::int32, count, device);
  check_buffer(op, "members", arguments.members, DType::int32, count, device);
  check_buffer(op, "spans", arguments.spans, DType::int32, 2 * room, device);
  check_buffer(op, "indices", arguments.indices, DType::int32, room * std::ssize(arguments.grid),
               device);
  if (!arguments.batch.present()) return;
  check_buffer(op, "batch", arguments.batch, DType::int64, count, device);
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

struct GatherJob {
  Lists lists;
  const char* input;
  const char* filler;
  char* output;
  std::int64_t rows;
  std::int64_t slots;
  std::int64_t bytes;  // of a row
  bool filler_for_each_list;
};

template <std::int64_t known_bytes>
void copy_lists(GatherJob job, std::int64_t begin, std::int64_t end) {
  const std::int64_t bytes = known_bytes > 0 ? known_bytes : job.bytes;
  for (std::int64_t list = begin; list < end; ++list) {
    char* const to = job.output + (list * job.slots * bytes);
    const char* const absent = job.filler + (job.filler_for_each_list ? list * bytes : 0);
    const std::int32_t* const members = job.lists.first(list);
    const std::int64_t length = smaller(job.lists.length(list), job.slots);
    std::int64_t slot = 0;
    for (; slot < length; ++slot) {
      const std::int64_t row = members[slot * job.lists.slot_stride];
      const bool is_row = row >= 0 && row < job.rows;
      std::memcpy(to + (slot * bytes), is_row ? job.input + (row * bytes) : absent, bytes);
    }
    for (; slot < job.slots; ++slot) std::memcpy(to + (slot * bytes), absent, bytes);
  }
}

}  // namespace

std::int64_t voxelize(std::string_view op, const Voxelize& arguments, Stream /*stream*/) {
  const Backend backend = sparse_backend(op, arguments.points.device);
  check(op, arguments);
  const std::int64_t outside = checked_volume(op, arguments.grid);
  const std::int64_t count = arguments.points.sizes[0];
  const std::int64_t room = arguments.spans.count / 2;
  const std::int64_t columns = std::ssize(arguments.grid);
  std::int32_t* const voxel_of = integers(arguments.voxel_of_point);
  std::int32_t* const members = integers(arguments.members);

  RowKeys rows = keys_of_points(backend, arguments, outside);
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
                const Buffer& spans, Stream /*stream*/) {
  const Device device = group_of_row.device;
  sparse_backend(op, device);
  if (group_of_row.dtype != DType::int32 || group_of_row.rank != 1) {
    throw ArgumentError(op, "the rows' groups", "an int32 vector", to_string(group_of_row.dtype));
  }
  const std::int64_t count = group_of_row.sizes[0];
  const std::int64_t groups = spans.count / 2;
  check_row_count(op, "the rows' groups", count);
  check_buffer(op, "members", members, DType::int32, count, device);
  check_buffer(op, "spans", spans, DType::int32, 2 * groups, device);

  const auto* const numbers = static_cast<const std::int32_t*>(group_of_row.data);
  RowKeys rows(count);
  parallel_ranges(count, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t i = begin; i < end; ++i) {
      const std::int64_t group = numbers[i * group_of_row.strides[0]];
      if (group < -1 || group >= groups) refuse_number(op, "a row's group", -1, groups, group, i);
      rows.set(i, group < 0 ? groups : group);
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

void gather_rows(std::string_view op, const TensorView& input, const RowLists& lists,
                 const Buffer& filler, const TensorView& output, Stream /*stream*/) {
  sparse_backend(op, input.device);
  check_matrix(op, "input", input);
  const Lists checked = checked_lists(op, lists, input.device);
  const std::int64_t channels = input.sizes[1];
  if (output.rank != 3 || output.sizes[0] != checked.count || output.sizes[2] != channels ||
      output.dtype != input.dtype || !output.is_contiguous()) {
    throw ArgumentError(op, "output", "contiguous [lists, slots, channels] of the input's dtype",
                        to_string(output.dtype) + " of shape " + to_string(output.shape()));
  }
  check_device(op, "output", output.device, input.device);
  if (output.count() == 0) return;
  const std::int64_t fillers = filler.count == channels ? 1 : checked.count;
  check_buffer(op, "filler", filler, input.dtype, fillers * channels, input.device);

  const GatherJob job{.lists = checked,
                      .input = static_cast<const char*>(input.data),
                      .filler = static_cast<const char*>(filler.data),
                      .output = static_cast<char*>(output.data),
                      .rows = input.sizes[0],
                      .slots = output.sizes[1],
                      .bytes = channels * size_of(input.dtype),
                      .filler_for_each_list = fillers > 1};
  advise_huge_pages(output.data, checked.count * job.slots * job.bytes);
  // A call to memcpy costs several times what copying a point of a few floats does.
  constexpr std::array copiers = {copy_lists<0>,  copy_lists<4>,  copy_lists<8>,
                                  copy_lists<12>, copy_lists<16>, copy_lists<20>};
  const auto copy = copiers[job.bytes % 4 == 0 && job.bytes <= 20 ? job.bytes / 4 : 0];
  parallel_ranges(
      checked.count, [&](std::int64_t begin, std::int64_t end) { copy(job, begin, end); },
      ceil_div(range_length, job.slots));
}

}  // namespace pumice
