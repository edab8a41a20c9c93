// Copies rows to and from the cells of a dense tensor.
#include <algorithm>
#include <array>
#include <cstring>

#include "core/checks.h"
#include "core/huge_pages.h"
#include "pumice/error.h"
#include "sparse/backend.h"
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

// A dense tensor in contiguous memory. With the channels last, all its cells count as one entry.
struct Layout {
  char* data;
  std::int64_t entries;
  std::int64_t cells;  // of each entry
  std::int64_t channels;
  std::int64_t element;  // bytes
  bool channels_last;

  [[nodiscard]] std::int64_t channel_stride() const { return channels_last ? 1 : cells; }
  [[nodiscard]] char* address(std::int64_t entry, std::int64_t cell) const {
    return data +
           (((entry * cells * channels) + (channels_last ? cell * channels : cell)) * element);
  }

  // Calls `body(entry, begin, end)` on runs of cells that cover the tensor.
  template <class Body>
  void for_each_tile(const Body& body) const {
    const std::int64_t least = channels_last ? 1 : 1024;
    const std::int64_t length = std::max(least, bytes_a_tile / (element * (channels + 1)));
    const std::int64_t tiles = ceil_div(cells, length);
    parallel_tasks(entries * tiles, [&](std::int64_t task) {
      const std::int64_t begin = task % tiles * length;
      body(task / tiles, begin, smaller(cells, begin + length));
    });
  }
};

Layout checked_layout(std::string_view op, const TensorView& dense) {
  check_rank(op, dense);
  const int last = dense.rank - 1;
  Layout layout{.data = static_cast<char*>(dense.data),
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

// Each row's key is the sum of its indices times `strides`.
RowKeys locate(std::string_view op, const Buffer& features, const Buffer& indices,
               const TensorView& dense, const std::int64_t* strides) {
  const int columns = dense.rank - 1;
  const std::int64_t count = indices.count / columns;
  check_row_count(op, "indices", count);
  check_buffer(op, "indices", indices, DType::int32, count * columns, dense.device);
  check_buffer(op, "features", features, dense.dtype, count * dense.sizes[columns], dense.device);
  RowKeys rows(count);
  parallel_ranges(count, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t row = begin; row < end; ++row) {
      const auto* const index = static_cast<const std::int32_t*>(indices.data) + (row * columns);
      std::int64_t key = 0;
      for (int column = 0; column < columns; ++column) {
        if (index[column] < 0 || index[column] >= dense.sizes[column]) {
          throw ArgumentError(
              op, "indices[" + std::to_string(row) + ", " + std::to_string(column) + "]",
              "at least 0 and below " + std::to_string(dense.sizes[column]),
              std::to_string(index[column]));
        }
        key += index[column] * strides[column];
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
                      const TensorView& dense, Stream /*stream*/) {
  sparse_backend(op, dense.device);
  const Layout layout = checked_layout(op, dense);
  std::array<std::int64_t, TensorView::max_rank> strides{};
  strides[dense.rank - 2] = 1;
  for (int d = dense.rank - 2; d > 0; --d) strides[d - 1] = strides[d] * dense.sizes[d];
  RowKeys rows = locate(op, features, indices, dense, strides.data());
  if (dense.count() == 0) return;
  rows.sort(layout.entries * layout.cells);

  advise_huge_pages(dense.data, dense.count() * layout.element);
  const std::int64_t planes = layout.channels_last ? 1 : layout.channels;
  const std::int64_t cell_stride = layout.channels / planes;
  layout.for_each_tile([&](std::int64_t entry, std::int64_t begin, std::int64_t end) {
    char* const tile = layout.address(entry, begin);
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
                       const Buffer& features, Stream /*stream*/) {
  sparse_backend(op, dense.device);
  check_rank(op, dense);
  const RowKeys rows = locate(op, features, indices, dense, dense.strides.data());
  if (features.count == 0) return;
  const Exchange job{.dense = static_cast<char*>(dense.data),
                     .features = static_cast<char*>(features.data),
                     .channels = dense.sizes[dense.rank - 1],
                     .channel_stride = dense.strides[dense.rank - 1],
                     .key_stride = 1};
  advise_huge_pages(features.data, features.count * size_of(features.dtype));
  parallel_ranges(features.count / job.channels, [&](std::int64_t begin, std::int64_t end) {
    exchange_for<false>(dense.dtype)(job, rows, begin, end);
  });
}

void find_active_cells(std::string_view op, const TensorView& dense, const Buffer& active,
                       Stream /*stream*/) {
  const Backend backend = sparse_backend(op, dense.device);
  const Layout layout = checked_layout(op, dense);
  check_buffer(op, "active", active, DType::uint8, layout.entries * layout.cells, dense.device);
  layout.for_each_tile([&](std::int64_t entry, std::int64_t begin, std::int64_t end) {
    PUMICE_CPU_KERNEL(backend, mark_active)(
        layout.address(entry, begin), dense.dtype, end - begin, layout.channels,
        layout.channel_stride(),
        static_cast<std::uint8_t*>(active.data) + (entry * layout.cells) + begin);
  });
}

}  // namespace pumice
