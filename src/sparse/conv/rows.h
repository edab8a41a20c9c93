// How the CUDA convolution kernels find rows in a table, and how they read and write sums.
//
// Nothing on the host has seen a table's values, so a row that is out of range is no row.
#pragma once

#include "formats/floating.h"
#include "simt/async_copy.h"
#include "simt/simt.h"
#include "sparse/conv/device_jobs.h"

namespace pumice::PUMICE_TARGET {

PUMICE_DEVICE_INLINE int thread_index() { return static_cast<int>(threadIdx.x); }
PUMICE_DEVICE_INLINE int block_size() { return static_cast<int>(blockDim.x); }

// The row, or -1.
PUMICE_DEVICE_INLINE std::int32_t row_among(std::int32_t row, std::int64_t rows) {
  return as_unsigned(row) < static_cast<std::uint32_t>(rows) ? row : -1;
}

PUMICE_DEVICE_INLINE std::int32_t row_of_column(const ConvTable& table, std::int64_t column) {
  if (column >= table.columns) return -1;
  return table.order == nullptr ? static_cast<std::int32_t>(column)
                                : row_among(table.order[column], table.columns);
}

// The pairs that one line of a table has in a span of its columns, in shared memory.
struct PairList {
  static constexpr int scratch_size = 8;
  std::int32_t* memory;
  int span;

  static constexpr int integers_for(int span) { return (2 * span) + scratch_size; }
  [[nodiscard]] PUMICE_DEVICE_INLINE std::int32_t* sources() const { return memory; }
  [[nodiscard]] PUMICE_DEVICE_INLINE std::int32_t* targets() const { return memory + span; }

  // The whole block calls this. Returns the number of pairs, after which -1 pads both lists to a
  // whole panel. The order depends only on the table and the block's size.
  template <int per_thread>
  [[nodiscard]] PUMICE_DEVICE_INLINE int fill(const ConvTable& table, std::int64_t line,
                                              std::int64_t first, std::uint32_t input_rows) const {
    const std::int32_t* neighbours = table.neighbours + (line * table.columns) + first;
    const auto columns = static_cast<int>(smaller(span, table.columns - first));
    std::int32_t from[per_thread];
    int own = 0;
    PUMICE_UNROLL
    for (int i = 0; i < per_thread; ++i) {
      const int column = thread_index() + (i * block_size());
      from[i] = row_among(column < columns ? neighbours[column] : -1, input_rows);
      own += from[i] < 0 ? 0 : 1;
    }
    const auto [start, count] = block_prefix_sum(own, targets() + span);
    int place = start;
    PUMICE_UNROLL
    for (int i = 0; i < per_thread; ++i) {
      if (from[i] < 0) continue;
      const int column = static_cast<int>(first) + thread_index() + (i * block_size());
      // Copied, since the weight's gradient has no registers left to load them into.
      if (table.order == nullptr) {
        targets()[place] = column;
      } else {
        copy_async<4>(targets() + place, table.order + column);
      }
      sources()[place++] = from[i];
    }
    commit_copies();
    wait_for_copies();
    PUMICE_NO_UNROLL
    for (int i = start; i < place; ++i) targets()[i] = row_among(targets()[i], table.columns);
    const int padding = count + thread_index();
    if (padding < round_up(count, panel_size)) sources()[padding] = targets()[padding] = -1;
    block_barrier();
    return count;
  }
};

// The channels of one piece, as floats. A `place` counts pieces of Format from a matrix's start.
template <class Format>
struct PieceValues {
  using Storage = Format::Storage;
  static constexpr int size = piece_bytes / sizeof(Storage);
  float values[size];

  static PUMICE_DEVICE_INLINE PieceValues load(const void* pieces, std::int64_t place) {
    const auto stored = load_pack<size>(static_cast<const Storage*>(pieces) + (place * size));
    PieceValues result;
    PUMICE_UNROLL
    for (int i = 0; i < size; ++i) result.values[i] = Format::decode(stored.values[i]);
    return result;
  }

  static PUMICE_DEVICE_INLINE PieceValues carried(const DeviceConvJob& job, std::int64_t place) {
    PieceValues result;
    PUMICE_UNROLL
    for (int i = 0; i < size; i += 4) {
      const auto four = load_pack<4>(job.carried + (place * size) + i);
      PUMICE_UNROLL
      for (int j = 0; j < 4; ++j) result.values[i + j] = four.values[j];
    }
    return result;
  }

  // Zeros where there is none.
  static PUMICE_DEVICE_INLINE PieceValues bias(const DeviceConvJob& job, std::int64_t group,
                                               int piece) {
    const int count = job.bias == nullptr ? 0 : job.shape.outputs.count;
    PieceValues result;
    PUMICE_UNROLL
    for (int i = 0; i < size; ++i) {
      const int channel = (piece * size) + i;
      result.values[i] =
          channel < count
              ? Format::decode(static_cast<const Storage*>(job.bias)[(group * count) + channel])
              : 0.0F;
    }
    return result;
  }

  PUMICE_DEVICE_INLINE void store_sums(float* sums, std::int64_t place) const {
    PUMICE_UNROLL
    for (int i = 0; i < size; i += 4) {
      store_pack(sums + (place * size) + i,
                 Pack<float, 4>{{values[i], values[i + 1], values[i + 2], values[i + 3]}});
    }
  }

  PUMICE_DEVICE_INLINE void store(const DeviceConvJob& job, std::int64_t place) {
    if (job.relu) {
      PUMICE_UNROLL
      for (int i = 0; i < size; ++i) values[i] = max(0.0F, values[i]);
    }
    if constexpr (!std::is_same_v<Storage, float>) {
      if (job.output != nullptr) {
        Pack<Storage, size> rounded;
        PUMICE_UNROLL
        for (int i = 0; i < size; ++i) rounded.values[i] = Format::encode(values[i]);
        store_pack(static_cast<Storage*>(job.output) + (place * size), rounded);
        return;
      }
    }
    store_sums(job.sums, place);
  }
};

}  // namespace pumice::PUMICE_TARGET
