// Copies rows to and from the cells of a dense tensor.
#include <algorithm>
#include <array>
#include <cstring>

#include "core/buffers.h"
#include "core/checks.h"
#include "core/huge_pages.h"
#include "pumice/error.h"
#include "sparse/ranges.h"
#include "sparse/row_checks.h"
#include "sparse/row_keys.h"

namespace pumice {
namespace {

// A tile is zeroed and then filled while it is still in the cache.
constexpr std::int64_t bytes_a_tile = 1 << 18;
// Rows that go to the channels' planes together, so that neighbours share each cache line's visit.
constexpr std::int64_t rows_a_group = 16;

void check_rank(std::string_view op, const TensorView& dense) {
  if (dense.rank < 3) {
    throw ArgumentError(op, "dense", "of shape [batch, *cells, channels]",
                        to_string(dense.shape()));
  }
}

char* address_of(const DenseLayout& layout, std::int64_t entry, std::int64_t cell) {
  const std::int64_t within = layout.channels_last ? cell * layout.channels : cell;
  return layout.data + (((entry * layout.cells * layout.channels) + within) * layout.element);
}

// Calls `body(entry, begin, end)` on runs of cells that cover the tensor.
template <class Body>
void for_each_tile(const DenseLayout& layout, const Body& body) {
  const std::int64_t least = layout.channels_last ? 1 : 1024;
  const std::int64_t length =
      std::max(least, bytes_a_tile / (layout.element * (layout.channels + 1)));
  const std::int64_t tiles = ceil_div(layout.cells, length);
  parallel_tasks(layout.entries * tiles, [&](std::int64_t task) {
    const std::int64_t begin = task % tiles * length;
    body(task / tiles, begin, smaller(layout.cells, begin + length));
  });
}

DenseLayout checked_layout(std::string_view op, const TensorView& dense) {
  check_rank(op, dense);
  const int last = dense.rank - 1;
  DenseLayout layout{.data = static_cast<char*>(dense.data),
                     .entries = 1,
                     .cells = checked_volume(op, dense.shape().first(last)),
                     .channels = dense.sizes[last],
                     .element = size_of(dense.dtype),
                     .channels_last = dense.count() == 0 || dense.is_contiguous()};
  if (layout.channels_last) return layout;
  TensorView planes = dense;
  std::rotate(&planes.sizes[1], &planes.sizes[last], planes.sizes.data() + dense.rank);
  std::rotate(&planes.strides[1], &planes.strides[last], planes.strides.data() + dense.rank);
  if (!planes.is_contiguous()) {
    throw ArgumentError(op, "dense", "contiguous, with the channels first or last",
                        "a strided tensor");
  }
  layout.entries = dense.sizes[0];
  layout.cells /= layout.entries;
  return layout;
}

void check_rows(std::string_view op, const Buffer& features, const Buffer& indices,
                const TensorView& dense) {
  const int columns = dense.rank - 1;
  const std::int64_t count = indices.count / columns;
  check_row_count(op, count, "indices");
  check_buffer(op, "indices", indices, DType::int32, count * columns, dense.device);
  check_buffer(op, "features", features, dense.dtype, count * dense.sizes[columns], dense.device);
}

// Checks the indices. Each row's key is the sum of them times `strides`.
RowKeys locate(std::string_view op, const Target& target, const Buffer& indices,
               const TensorView& dense, const std::int64_t* strides) {
  const int columns = dense.rank - 1;
  const std::int64_t count = indices.count / columns;
  const HostIntegers on_host(target, static_cast<std::int32_t*>(indices.data), indices.count);
  RowKeys rows(count);
  parallel_ranges(count, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      std::int64_t key = 0;
      for (int column = 0; column < columns; ++column) {
        const std::int64_t index = on_host[(row * columns) + column];
        if (index < 0 || index >= dense.sizes[column]) {
          throw ArgumentError(
              op, "indices[" + std::to_string(row) + ", " + std::to_string(column) + "]",
              "at least 0 and below " + std::to_string(dense.sizes[column]), std::to_string(index));
        }
        key += index * strides[column];
      }
      rows.set(row, key);
    }
  });
  return rows;
}

// Rows of a matrix, and their cells: `dense` plus a key times `key_stride`. Strides count elements.
struct Exchange {
  char* dense;
  char* features;
  std::int64_t channels;
  std::int64_t channel_stride;
  std::int64_t key_stride;
  std::int64_t first_key;
};

template <bool to_dense, std::int64_t element>
void exchange_elements(Exchange job, const RowKeys& rows, std::int64_t begin, std::int64_t end) {
  const auto copy = [&](std::int64_t place, std::int64_t channel, std::int64_t bytes) {
    const std::int64_t at =
        ((rows.key(place) - job.first_key) * job.key_stride) + (channel * job.channel_stride);
    char* const cell = job.dense + (at * element);
    char* const feature = job.features + (((rows.row(place) * job.channels) + channel) * element);
    std::memcpy(to_dense ? cell : feature, to_dense ? feature : cell, bytes);
  };
  if (job.channel_stride == 1) {
    for (; begin < end; ++begin) copy(begin, 0, job.channels * element);
    return;
  }
  while (begin < end) {
    const std::int64_t stop = begin + smaller(rows_a_group, end - begin);
    for (std::int64_t channel = 0; channel < job.channels; ++channel) {
      for (std::int64_t place = begin; place < stop; ++place) copy(place, channel, element);
    }
    begin = stop;
  }
}

template <bool to_dense>
auto* exchange_for(DType dtype) {
  switch (size_of(dtype)) {
    case 1:
      return exchange_elements<to_dense, 1>;
    case 2:
      return exchange_elements<to_dense, 2>;
    case 4:
      return exchange_elements<to_dense, 4>;
    default:
      return exchange_elements<to_dense, 8>;
  }
}

}  // namespace

void scatter_to_dense(std::string_view op, const Buffer& features, const Buffer& indices,
                      const TensorView& dense, const SparseCall& call) {
  const Target target(op, dense.device, call.stream);
  const DenseLayout layout = checked_layout(op, dense);
  check_rows(op, features, indices, dense);
  if (target.is_device()) {
    if (!call.trusted) locate(op, target, indices, dense, dense.strides.data());
    if (dense.count() == 0) return;
    PUMICE_DEVICE_KERNEL(target.backend, scatter_cells)(features, indices, dense, call.trusted,
                                                        call.scratch, call.stream);
    return;
  }
  std::array<std::int64_t, TensorView::max_rank> strides{};
  strides[dense.rank - 2] = 1;
  for (int d = dense.rank - 2; d > 0; --d) strides[d - 1] = strides[d] * dense.sizes[d];
  RowKeys rows = locate(op, target, indices, dense, strides.data());
  if (dense.count() == 0) return;
  rows.sort(layout.entries * layout.cells);

  advise_huge_pages(dense.data, dense.count() * layout.element);
  const std::int64_t planes = layout.channels_last ? 1 : layout.channels;
  const std::int64_t cell_stride = layout.channels / planes;
  for_each_tile(layout, [&](std::int64_t entry, std::int64_t begin, std::int64_t end) {
    char* const tile = address_of(layout, entry, begin);
    for (std::int64_t plane = 0; plane < planes; ++plane) {
      std::memset(tile + (plane * layout.cells * layout.element), 0,
                  (end - begin) * cell_stride * layout.element);
    }
    const Exchange job{.dense = tile,
                       .features = static_cast<char*>(features.data),
                       .channels = layout.channels,
                       .channel_stride = layout.channel_stride(),
                       .key_stride = cell_stride,
                       .first_key = (entry * layout.cells) + begin};
    exchange_for<true>(dense.dtype)(job, rows, rows.place_of(job.first_key),
                                    rows.place_of(job.first_key + end - begin));
  });
}

void gather_from_dense(std::string_view op, const TensorView& dense, const Buffer& indices,
                       const Buffer& features, const SparseCall& call) {
  const Target target(op, dense.device, call.stream);
  check_rank(op, dense);
  check_rows(op, features, indices, dense);
  if (target.is_device()) {
    if (!call.trusted) locate(op, target, indices, dense, dense.strides.data());
    if (features.count == 0) return;
    PUMICE_DEVICE_KERNEL(target.backend, gather_cells)(dense, indices, features, call.stream);
    return;
  }
  const RowKeys rows = locate(op, target, indices, dense, dense.strides.data());
  if (features.count == 0) return;
  const Exchange job{.dense = static_cast<char*>(dense.data),
                     .features = static_cast<char*>(features.data),
                     .channels = dense.sizes[dense.rank - 1],
                     .channel_stride = dense.strides[dense.rank - 1],
                     .key_stride = 1};
  prepare_output(features);
  parallel_ranges(features.count / job.channels, [&](std::int64_t begin, std::int64_t end) {
    exchange_for<false>(dense.dtype)(job, rows, begin, end);
  });
}

void find_active_cells(std::string_view op, const TensorView& dense, const Buffer& active,
                       Stream stream) {
  const Target target(op, dense.device, stream);
  const DenseLayout layout = checked_layout(op, dense);
  check_buffer(op, "active", active, DType::uint8, layout.entries * layout.cells, dense.device);
  if (target.is_device()) {
    PUMICE_DEVICE_KERNEL(target.backend, mark_active_cells)(
        layout, dense.dtype, static_cast<std::uint8_t*>(active.data), stream);
    return;
  }
  for_each_tile(layout, [&](std::int64_t entry, std::int64_t begin, std::int64_t end) {
    PUMICE_CPU_KERNEL(target.backend, mark_active)(
        address_of(layout, entry, begin), dense.dtype, end - begin, layout.channels,
        layout.channel_stride(),
        static_cast<std::uint8_t*>(active.data) + (entry * layout.cells) + begin);
  });
}

}  // namespace pumice
