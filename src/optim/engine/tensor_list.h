// How kernels walk many tensors in one call.
//
// Each tensor is cut, in row-major order, into tiles that share one scale and one noise stream.
// Runs of tiles form chunks, numbered across the whole list: a chunk is one task on the CPU and one
// thread block on CUDA. No cut depends on strides or threads, so neither do the results.
#pragma once

#include <cstdint>
#include <vector>

#include "core/dispatch.h"
#include "core/portable.h"
#include "core/strides.h"

namespace pumice::optim {

constexpr int tile_size = 256;
constexpr int cpu_chunk_size = 256 * tile_size;
constexpr int cuda_chunk_size = 32 * tile_size;

// The 8-bit floats have no dtype of their own: they are stored as uint8. A packed gradient
// (packing.h) is int8 in the tapered code.
enum class Encoding : std::uint8_t { plain, e4m3, e5m2, tapered };

// A floating tensor. `layout` indexes the list's strides, and is negative if it is contiguous.
struct Operand {
  void* data;
  int layout;
  DType dtype;
  Encoding encoding = Encoding::plain;
  const float* tile_scales = nullptr;  // of the tapered code

  [[nodiscard]] PUMICE_INLINE const Strides* strides(const Strides* layouts) const {
    return layout < 0 ? nullptr : layouts + layout;
  }
};

// Entries have `count` elements and own the chunks from `first_chunk` on.
template <class Entry>
struct TensorList {
  const Entry* entries;
  const Strides* layouts;
  std::int64_t chunk_count;
  int entry_count;
  int layout_count;

  // The last entry that starts at or before the chunk, which passes over empty tensors.
  [[nodiscard]] PUMICE_INLINE int owner_of(std::int64_t chunk) const {
    int low = 0;
    for (int high = entry_count; high - low > 1;) {
      const int middle = low + ((high - low) / 2);
      (entries[middle].first_chunk <= chunk ? low : high) = middle;
    }
    return low;
  }

  [[nodiscard]] PUMICE_INLINE std::int64_t end_chunk_of(int index) const {
    return index + 1 < entry_count ? entries[index + 1].first_chunk : chunk_count;
  }

  // The workspace that a device needs for its copy of the list.
  [[nodiscard]] PUMICE_INLINE std::int64_t entry_bytes() const {
    return round_up(entry_count * std::int64_t{sizeof(Entry)}, 16);
  }
  [[nodiscard]] PUMICE_INLINE std::int64_t bytes() const {
    return entry_bytes() + round_up(layout_count * std::int64_t{sizeof(Strides)}, 16);
  }
};

template <class Entry>
class TensorListBuilder {
 public:
  explicit TensorListBuilder(Backend backend)
      : chunk_size_(runs_cuda_kernels(backend) ? cuda_chunk_size : cpu_chunk_size) {}

  Operand operand(const TensorView& view) {
    Operand operand{.data = view.data, .layout = -1, .dtype = view.dtype};
    if (view.is_contiguous()) return operand;
    operand.layout = static_cast<int>(layouts_.size());
    layouts_.push_back(strides_of(view));
    return operand;
  }

  void add(Entry entry) {
    entry.first_chunk = chunk_count_;
    chunk_count_ += ceil_div(entry.count, chunk_size_);
    entries_.push_back(entry);
  }

  [[nodiscard]] TensorList<Entry> list() const {
    return {.entries = entries_.data(),
            .layouts = layouts_.data(),
            .chunk_count = chunk_count_,
            .entry_count = static_cast<int>(entries_.size()),
            .layout_count = static_cast<int>(layouts_.size())};
  }

 private:
  std::int64_t chunk_size_;
  std::int64_t chunk_count_ = 0;
  std::vector<Entry> entries_;
  std::vector<Strides> layouts_;
};

}  // namespace pumice::optim
