// Presents any tile of a floating tensor as `tile_size` consecutive floats.
#pragma once

#include <type_traits>

#include "core/parallel.h"
#include "formats/fp8.h"
#include "formats/noise.h"
#include "formats/tapered.h"
#include "optim/engine/tensor_list.h"
#include "simd/memory.h"

namespace pumice::PUMICE_TARGET {

struct TileSpan {
  std::int64_t first;
  int count;

  [[nodiscard]] PUMICE_INLINE std::int64_t index() const { return first / optim::tile_size; }
  [[nodiscard]] PUMICE_INLINE bool full() const { return count == optim::tile_size; }
};

struct ElementRange {
  std::int64_t begin;
  std::int64_t end;
};

template <class Entry>
PUMICE_INLINE ElementRange range_of(const Entry& entry, std::int64_t chunk) {
  const std::int64_t begin = (chunk - entry.first_chunk) * optim::cpu_chunk_size;
  return {.begin = begin, .end = smaller(begin + optim::cpu_chunk_size, entry.count)};
}

template <class Visit>
PUMICE_INLINE void for_each_tile(ElementRange range, Visit&& visit) {
  const auto [begin, end] = range;
  for (std::int64_t first = begin; first < end; first += optim::tile_size) {
    visit(TileSpan{.first = first,
                   .count = static_cast<int>(smaller(optim::tile_size, end - first))});
  }
}

// For a job on one tensor. It is static because the check of symbols cannot demangle its tasks.
template <class Job>
static void for_each_tile_in_parallel(const Job& job, void (*work)(const Job&, TileSpan)) {
  parallel_tasks(ceil_div(job.count, optim::cpu_chunk_size), [&](std::int64_t chunk) {
    for_each_tile(range_of(job, chunk), [&](TileSpan span) { work(job, span); });
  });
}

template <int count, class T>
PUMICE_INLINE void prefetch(const T* at, std::size_t ahead = std::size_t{2} * optim::tile_size) {
  prefetch_ahead<count>(at, ahead);
}

// Starts the address translation of a coming page, which takes longer than fetching its lines.
template <class T>
PUMICE_INLINE void prefetch_page(const T* at) {
  prefetch<1>(at, std::size_t{3} * 4096 / sizeof(T));
}

// Whole contiguous tiles are used in place. Others pass through `buffer`, padded with zeros.
template <class T>
class TileAccess {
 public:
  PUMICE_INLINE TileAccess(void* data, const Strides* strides, TileSpan span, T* buffer)
      : data_(static_cast<T*>(data)),
        strides_(strides),
        span_(span),
        in_place_(strides == nullptr && span.full()),
        elements_(in_place_ ? data_ + span.first : buffer) {}

  [[nodiscard]] PUMICE_INLINE T* elements() const { return elements_; }

  [[nodiscard]] PUMICE_INLINE T* read() const {
    if (in_place_) {
      prefetch_page(elements_);
      return elements_;
    }
    if (strides_ == nullptr) {
      memcpy(elements_, data_ + span_.first, span_.count * sizeof(T));
    } else {
      gather_strided(elements_, data_, *strides_, sizeof(T), span_.first, span_.count);
    }
    memset(elements_ + span_.count, 0, (optim::tile_size - span_.count) * sizeof(T));
    return elements_;
  }

  PUMICE_INLINE void write_back() const {
    if (in_place_) return;
    if (strides_ == nullptr) {
      memcpy(data_ + span_.first, elements_, span_.count * sizeof(T));
    } else {
      scatter_strided(data_, elements_, *strides_, sizeof(T), span_.first, span_.count);
    }
  }

 private:
  T* data_;
  const Strides* strides_;
  TileSpan span_;
  bool in_place_;
  T* elements_;
};

// A tile of one of formats/fp8.h's formats, times a scale. FP8 goes by way of float16, in a loop
// that the compiler vectorizes with 16-bit lanes: that takes a third of the operations of
// `Format::load`.
template <class Format>
PUMICE_INLINE void widen_tile(const typename Format::Storage* stored, float scale, float* out) {
  prefetch<optim::tile_size>(stored);
  if constexpr (sizeof *stored == 2) {
#pragma GCC unroll 4
    for (int i = 0; i < optim::tile_size; i += lanes) {
      store(out + i, Float16::load(stored + i) * scale);
    }
  } else {
    constexpr bool is_e4m3 = std::is_same_v<Format, E4M3>;
    alignas(64) std::uint16_t halves[optim::tile_size];
    for (int i = 0; i < optim::tile_size; ++i) {
      const auto high = static_cast<std::uint16_t>(stored[i] << 8);
      // E4M3's exponent lacks the top bit. Only its NaN, all ones, carries into that.
      const auto magnitude = static_cast<std::uint16_t>((high & 0x7F00) >> 1);
      halves[i] = is_e4m3 ? (high & 0x8000) | magnitude | ((magnitude + 0x80) & 0x4000) : high;
    }
    const float gain = is_e4m3 ? 256 * scale : scale;
#pragma GCC unroll 4
    for (int i = 0; i < optim::tile_size; i += lanes) {
      store(out + i, Float16::load(halves + i) * gain);
    }
  }
}

template <class Visit>
PUMICE_INLINE auto with_stored_format(const optim::Operand& operand, Visit&& visit) {
  if (operand.encoding == optim::Encoding::e4m3) return visit(E4M3{});
  if (operand.encoding == optim::Encoding::e5m2) return visit(E5M2{});
  return with_format(operand.dtype, visit);
}

struct alignas(64) TileBuffer {
  float floats[optim::tile_size];
  std::uint16_t halves[optim::tile_size];

  template <class Format>
  PUMICE_INLINE TileAccess<typename Format::Storage> access(const optim::Operand& operand,
                                                            const Strides* layouts, TileSpan span) {
    const Strides* strides = operand.strides(layouts);
    if constexpr (sizeof(typename Format::Storage) == sizeof(float)) {
      return {operand.data, strides, span, floats};
    } else {
      return {operand.data, strides, span, reinterpret_cast<Format::Storage*>(halves)};
    }
  }

  // The tile as floats: the tensor's own memory where that is possible.
  PUMICE_INLINE float* read(const optim::Operand& operand, const Strides* layouts, TileSpan span) {
    if (operand.encoding == optim::Encoding::tapered) return read_packed(operand, layouts, span);
    return with_stored_format(operand, [&]<class Format>(Format) -> float* {
      auto* stored = access<Format>(operand, layouts, span).read();
      if constexpr (sizeof *stored == sizeof(float)) {
        return stored;
      } else if constexpr (sizeof *stored == 1) {
        widen_tile<Format>(stored, 1, floats);
        return floats;
      } else {
        PUMICE_UNROLL
        for (int i = 0; i < optim::tile_size; i += lanes)
          store(floats + i, Format::load(stored + i));
        return floats;
      }
    });
  }

  float* read_packed(const optim::Operand& operand, const Strides* layouts, TileSpan span) {
    auto* padded = reinterpret_cast<std::int8_t*>(halves);
    const std::int8_t* codes =
        TileAccess(operand.data, operand.strides(layouts), span, padded).read();
    prefetch<optim::tile_size>(codes);
    const float scale = operand.tile_scales[span.index()];
#pragma GCC unroll 4
    for (int i = 0; i < optim::tile_size; i += lanes) {
      store(floats + i, Tapered::decode<Floats>(load_widened(codes + i), scale));
    }
    return floats;
  }

  // The same for a float16 tensor, times a scale.
  PUMICE_INLINE float* read_scaled(const optim::Operand& operand, const Strides* layouts,
                                   TileSpan span, float scale) {
    widen_tile<ScaledFloat16>(access<Float16>(operand, layouts, span).read(), scale, floats);
    return floats;
  }
};

// Two vectors at once, which AVX2 packs in fewer instructions.
PUMICE_INLINE void store_high_halves(std::uint16_t* to, UInts first, UInts second) {
#ifdef PUMICE_TARGET_AVX2
  const __m256i packed =
      _mm256_packus_epi32(raw(as_signed(first >> 16)), raw(as_signed(second >> 16)));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permute4x64_epi64(packed, 0xD8));
#else
  store_high_halves(to, first);
  store_high_halves(to + lanes, second);
#endif
}

// A tile's noise, vector by vector.
class NoiseStream {
 public:
  PUMICE_INLINE explicit NoiseStream(TileNoise noise)
      : bits_(noise.at(lane_indices())), step_(broadcast<UInts>(noise.stride() * lanes)) {}

  PUMICE_INLINE UInts next() {
    const UInts bits = bits_;
    bits_ += step_;
    return bits;
  }

 private:
  UInts bits_;
  UInts step_;
};

}  // namespace pumice::PUMICE_TARGET
