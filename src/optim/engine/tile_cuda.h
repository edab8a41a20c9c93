// How a warp holds a tile. Each lane has two quads of four consecutive elements, half a tile apart,
// so that every access of the warp is one contiguous stretch, whatever the element size.
#pragma once

#include "formats/fp8.h"
#include "formats/tapered.h"
#include "optim/engine/tensor_list.h"
#include "simt/simt.h"

namespace pumice::PUMICE_TARGET {

constexpr int quad_size = 4;
constexpr int quads_per_lane = 2;
constexpr int lane_elements = quad_size * quads_per_lane;
static_assert(lane_elements * warp_size == optim::tile_size);

constexpr int block_warps = 8;
constexpr int block_threads = block_warps * warp_size;

struct TileSpan {
  std::int64_t first;
  int count;

  [[nodiscard]] PUMICE_DEVICE_INLINE std::int64_t index() const { return first / optim::tile_size; }

  // Where in the tile this lane's element `e` lies.
  static PUMICE_DEVICE_INLINE int place_of(int e) {
    return ((e / quad_size) * warp_size * quad_size) + (lane_index() * quad_size) + (e % quad_size);
  }
};

// Calls `visit(TileSpan)` for this warp's tiles of this block's chunk.
template <class Entry, class Visit>
PUMICE_DEVICE_INLINE void for_each_tile(const Entry& entry, Visit&& visit) {
  const std::int64_t begin = (blockIdx.x - entry.first_chunk) * optim::cuda_chunk_size;
  const std::int64_t end = smaller(begin + optim::cuda_chunk_size, entry.count);
  for (std::int64_t first = begin + (std::int64_t{warp_index()} * optim::tile_size); first < end;
       first += std::int64_t{block_warps} * optim::tile_size) {
    visit(TileSpan{.first = first,
                   .count = static_cast<int>(smaller(optim::tile_size, end - first))});
  }
}

// A lane's elements as stored, not yet converted: a kernel can issue all its loads before it waits
// for any, although element sizes are known only at run time.
class RawElements {
 public:
  // Elements beyond the tile's end are zero.
  PUMICE_DEVICE_INLINE void load(const void* data, int size, const Strides* strides,
                                 TileSpan span) {
    const char* bytes = static_cast<const char*>(data);
    if (!is_regular(data, size, strides, span)) {
      load_one_by_one(bytes, size, strides, span);
    } else if (size == 4) {
      load_quads<4>(bytes, span);
    } else if (size == 2) {
      load_quads<2>(bytes, span);
    } else {
      load_quads<1>(bytes, span);
    }
  }

  template <int size>
  PUMICE_DEVICE_INLINE void store(void* data, const Strides* strides, TileSpan span) {
    char* bytes = static_cast<char*>(data);
    if (!is_regular(data, size, strides, span)) {
      store_one_by_one<size>(bytes, strides, span);
      return;
    }
    PUMICE_UNROLL
    for (int q = 0; q < quads_per_lane; ++q) {
      Pack<std::uint32_t, size> pack;
      PUMICE_UNROLL
      for (int w = 0; w < size; ++w) pack.values[w] = words_[(q * size) + w];
      store_pack(reinterpret_cast<std::uint32_t*>(bytes + quad_offset(span, q, size)), pack);
    }
  }

  // For 4-bit codes. Each quad is two bytes, which need no alignment.
  PUMICE_DEVICE_INLINE void load_halves_of_bytes(const void* data, TileSpan span) {
    PUMICE_UNROLL
    for (int pair = 0; pair < lane_elements / 2; ++pair) {
      const int place = TileSpan::place_of(2 * pair);
      const auto* bytes = static_cast<const std::uint8_t*>(data);
      words_[pair] = place < span.count ? bytes[(span.first + place) / 2] : 0;
    }
  }
  [[nodiscard]] PUMICE_DEVICE_INLINE std::int32_t half_of_byte(int e) const {
    return as_signed((words_[e / 2] >> (4 * (e % 2))) & 15U);
  }
  // Of elements that were set as bytes.
  PUMICE_DEVICE_INLINE void store_halves_of_bytes(void* data, TileSpan span) const {
    PUMICE_UNROLL
    for (int e = 0; e < lane_elements; e += 2) {
      const int place = TileSpan::place_of(e);
      if (place >= span.count) return;
      static_cast<std::uint8_t*>(data)[(span.first + place) / 2] =
          get<std::uint8_t>(e) | (get<std::uint8_t>(e + 1) << 4);
    }
  }

  template <class T>
  [[nodiscard]] PUMICE_DEVICE_INLINE T get(int e) const {
    constexpr int size = sizeof(T);
    const std::uint32_t word = words_[e * size / 4];
    if constexpr (size == 4) {
      return bit_cast<T>(word);
    } else {
      return static_cast<T>(word >> (8 * (e * size % 4)));
    }
  }

  // Elements must be set in order.
  template <class T>
  PUMICE_DEVICE_INLINE void set(int e, T value) {
    constexpr int size = sizeof(T);
    std::uint32_t& word = words_[e * size / 4];
    if constexpr (size == 4) {
      word = bit_cast<std::uint32_t>(value);
    } else {
      const int shift = 8 * (e * size % 4);
      const std::uint32_t bits = static_cast<std::make_unsigned_t<T>>(value);
      word = (shift == 0 ? 0 : word) | (bits << shift);
    }
  }

 private:
  static PUMICE_DEVICE_INLINE bool is_regular(const void* data, int size, const Strides* strides,
                                              TileSpan span) {
    const auto misalignment = reinterpret_cast<std::uintptr_t>(data) & ((quad_size * size) - 1);
    return strides == nullptr && span.count == optim::tile_size && misalignment == 0;
  }

  static PUMICE_DEVICE_INLINE std::int64_t quad_offset(TileSpan span, int quad, int size) {
    return (span.first + TileSpan::place_of(quad * quad_size)) * size;
  }

  static PUMICE_DEVICE_INLINE std::int64_t element_offset(const Strides* strides, TileSpan span,
                                                          int e) {
    const std::int64_t position = span.first + TileSpan::place_of(e);
    return strides == nullptr ? position : strides->offset(position);
  }

  template <int size>
  PUMICE_DEVICE_INLINE void load_quads(const char* bytes, TileSpan span) {
    PUMICE_UNROLL
    for (int q = 0; q < quads_per_lane; ++q) {
      const auto pack = load_pack<size>(
          reinterpret_cast<const std::uint32_t*>(bytes + quad_offset(span, q, size)));
      PUMICE_UNROLL
      for (int w = 0; w < size; ++w) words_[(q * size) + w] = pack.values[w];
    }
  }

  // The two slow paths shift elements through the words: indexing registers by a loop counter would
  // move them to memory, and unrolling would multiply the code.
  PUMICE_DEVICE_INLINE void load_one_by_one(const char* bytes, int size, const Strides* strides,
                                            TileSpan span) {
    const int bits = 8 * size;
    PUMICE_NO_UNROLL
    for (int e = lane_elements - 1; e >= 0; --e) {
      std::uint64_t carry = 0;
      if (TileSpan::place_of(e) < span.count) {
        const char* at = bytes + (element_offset(strides, span, e) * size);
        if (size == 4) carry = *reinterpret_cast<const std::uint32_t*>(at);
        if (size == 2) carry = *reinterpret_cast<const std::uint16_t*>(at);
        if (size == 1) carry = *reinterpret_cast<const std::uint8_t*>(at);
      }
      PUMICE_UNROLL
      for (std::uint32_t& word : words_) {
        carry |= std::uint64_t{word} << bits;
        word = static_cast<std::uint32_t>(carry);
        carry >>= 32;
      }
    }
  }

  template <int size>
  PUMICE_DEVICE_INLINE void store_one_by_one(char* bytes, const Strides* strides, TileSpan span) {
    using Stored = std::conditional_t<size == 4, std::uint32_t,
                                      std::conditional_t<size == 2, std::uint16_t, std::uint8_t>>;
    PUMICE_NO_UNROLL
    for (int e = 0; e < lane_elements && TileSpan::place_of(e) < span.count; ++e) {
      reinterpret_cast<Stored*>(bytes)[element_offset(strides, span, e)] = get<Stored>(0);
      PUMICE_UNROLL
      for (int w = 0; w < quads_per_lane * size; ++w) {
        const std::uint64_t next = w + 1 < quads_per_lane * size ? words_[w + 1] : 0;
        words_[w] = static_cast<std::uint32_t>(((next << 32) | words_[w]) >> (8 * size));
      }
    }
  }

  std::uint32_t words_[lane_elements]{};
};

PUMICE_DEVICE_INLINE RawElements load_operand(const optim::Operand& operand, const Strides* layouts,
                                              TileSpan span) {
  RawElements raw;
  const int narrow_size = operand.encoding == optim::Encoding::plain ? 2 : 1;
  raw.load(operand.data, operand.dtype == DType::float32 ? 4 : narrow_size,
           operand.strides(layouts), span);
  return raw;
}

PUMICE_DEVICE_INLINE void to_floats(const RawElements& raw, DType dtype,
                                    float (&values)[lane_elements]) {
  with_format(dtype, [&](auto format) {
    using Format = decltype(format);
    PUMICE_UNROLL
    for (int e = 0; e < lane_elements; ++e) {
      values[e] = Format::decode(raw.get<typename Format::Storage>(e));
    }
  });
}

// A gradient may also be FP8, or packed.
PUMICE_DEVICE_INLINE void gradient_to_floats(const RawElements& raw, const optim::Operand& gradient,
                                             TileSpan span, float (&values)[lane_elements]) {
  const auto widen = [&](auto format) {
    PUMICE_UNROLL
    for (int e = 0; e < lane_elements; ++e) values[e] = format.read(raw.get<std::uint8_t>(e));
  };
  if (gradient.encoding == optim::Encoding::plain) {
    to_floats(raw, gradient.dtype, values);
  } else if (gradient.encoding == optim::Encoding::tapered) {
    const float scale = gradient.tile_scales[span.index()];
    PUMICE_UNROLL
    for (int e = 0; e < lane_elements; ++e) {
      values[e] = Tapered::decode<float>(raw.get<std::int8_t>(e), scale);
    }
  } else if (gradient.encoding == optim::Encoding::e4m3) {
    widen(E4M3{});
  } else {
    widen(E5M2{});
  }
}

// Stores `value(format, e)`, rounded to nearest, for each of the lane's elements.
template <class Value>
PUMICE_DEVICE_INLINE void store_operand(const optim::Operand& operand, const Strides* layouts,
                                        TileSpan span, Value&& value) {
  with_format(operand.dtype, [&](auto format) {
    using Format = decltype(format);
    RawElements raw;
    PUMICE_UNROLL
    for (int e = 0; e < lane_elements; ++e) raw.set(e, Format::encode(value(format, e)));
    raw.store<sizeof(typename Format::Storage)>(operand.data, operand.strides(layouts), span);
  });
}

// An atomic maximum, of a magnitude given by its bits.
PUMICE_DEVICE_INLINE void raise_to(float& shared, std::int32_t magnitude) {
  auto* bits = reinterpret_cast<std::int32_t*>(&shared);
  // A stale value is only ever too low, so this spares most atomics and misses none.
  if (*bits < magnitude) atomic_max(bits, magnitude);
}

// Copies host bytes through kernel parameters. Unlike a memcpy this needs no pinned memory, never
// waits, and leaves a captured graph with its own copy. `bytes` is a multiple of 8.
void upload(void* device, const void* host, std::int64_t bytes, Stream stream);

template <class Entry>
optim::TensorList<Entry> upload(optim::TensorList<Entry> list, void* space, Stream stream) {
  void* layouts = static_cast<char*>(space) + list.entry_bytes();
  upload(space, list.entries, list.entry_count * std::int64_t{sizeof(Entry)}, stream);
  upload(layouts, list.layouts, list.layout_count * std::int64_t{sizeof(Strides)}, stream);
  list.entries = static_cast<const Entry*>(space);
  list.layouts = static_cast<const Strides*>(layouts);
  return list;
}

}  // namespace pumice::PUMICE_TARGET
