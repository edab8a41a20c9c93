// A hash table of 64-bit cell keys in device memory, with linear probing. One kernel fills it and
// later ones read it. Which slot a key gets depends on the order of threads; no result does.
#pragma once

#include "simt/simt.h"
#include "sparse/maps/kernels.h"

namespace pumice::PUMICE_TARGET {

// A slot is `words` words: the key plus one, or zero if it is free; then, if there are two, a row.
template <int words>
class CellTable {
 public:
  // `count` is from slots_for, so that a free slot ends every search.
  CellTable(std::int64_t* slots, std::int64_t count, Stream stream)
      : slots_(slots), mask_(count - 1) {
    fill_zero_async(slots, count * words * size_of(DType::int64), stream);
  }
  CellTable(Scratch& scratch, std::int64_t cells, Stream stream)
      : CellTable(scratch.take<std::int64_t>(words * slots_for(cells)), slots_for(cells), stream) {}
  CellTable() = default;

  [[nodiscard]] PUMICE_DEVICE_INLINE bool exists() const { return slots_ != nullptr; }

  struct Entry {
    std::int32_t* row;  // starts as zero
    bool is_new;
  };
  // NOLINTNEXTLINE(modernize-use-nodiscard)
  PUMICE_DEVICE_INLINE Entry insert(std::int64_t key) const {
    for (std::uint64_t at = hash(key);; ++at) {
      std::int64_t* const slot = slots_ + (words * (at & mask_));
      const std::int64_t old = atomic_compare_exchange(slot, 0, key + 1);
      if (old == 0 || old == key + 1) {
        return {.row = reinterpret_cast<std::int32_t*>(slot + 1), .is_new = old == 0};
      }
    }
  }

  // The key's row, or -1. One load fetches a slot's key and row.
  [[nodiscard]] PUMICE_DEVICE_INLINE std::int32_t find(std::int64_t key) const {
    static_assert(words == 2);
    for (std::uint64_t at = hash(key);; ++at) {
      const auto slot = load_pack<2>(slots_ + (words * (at & mask_)));
      if (slot.values[0] == key + 1) return static_cast<std::int32_t>(slot.values[1]);
      if (slot.values[0] == 0) return -1;
    }
  }

 private:
  // Keys of a scan are evenly spaced, often by a power of two, so all their bits must be mixed.
  static PUMICE_DEVICE_INLINE std::uint64_t hash(std::int64_t key) {
    constexpr std::uint64_t golden_ratio = 0x9E3779B97F4A7C15U;
    std::uint64_t bits = static_cast<std::uint64_t>(key) * golden_ratio;
    bits = (bits ^ (bits >> 32)) * golden_ratio;
    return bits ^ (bits >> 32);
  }

  std::int64_t* slots_ = nullptr;
  std::uint64_t mask_ = 0;
};

using CellSet = CellTable<1>;
using CellRows = CellTable<2>;

}  // namespace pumice::PUMICE_TARGET
