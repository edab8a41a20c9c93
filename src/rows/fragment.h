// The columns of a row that one CUDA thread holds in registers, and how they get there.
//
// A branch on a dtype goes around a whole fragment, so that all its loads are in flight at once.
#pragma once

#include "formats/floating.h"
#include "rows/layout.h"
#include "simt/simt.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#endif

namespace pumice::PUMICE_TARGET {

// Which columns of a tile are this thread's. Neighbouring threads take neighbouring packs.
template <int pack>
struct Columns {
  static constexpr int held = held_with(pack);

  int member;   // this thread's place among those that share the tile
  int members;  // their number
  int width;    // of the tile; zero past the last row

  [[nodiscard]] PUMICE_DEVICE_INLINE unsigned of(int element) const {
    return ((member + (element / pack * members)) * pack) + (element % pack);
  }
  [[nodiscard]] PUMICE_DEVICE_INLINE bool has(int element) const {
    return static_cast<int>(of(element / pack * pack)) < width;
  }

  // Starts the tile on its way to the L2 cache, which keeps memory busy while the block computes.
  PUMICE_DEVICE_INLINE void prefetch(const rows::Operand& operand, std::int64_t tile) const {
    if (operand.data != nullptr && member * held < width) {
      prefetch_to_l2(operand.at(tile + static_cast<unsigned>(member * held)));
    }
  }
};

template <class Format>
PUMICE_DEVICE_INLINE std::uint32_t encode_pair(float low, float high) {
#ifdef __CUDACC__
  if constexpr (std::is_same_v<Format, BFloat16>) {
    return bit_cast<std::uint32_t>(__nv_bfloat162_raw(__floats2bfloat162_rn(low, high)));
  } else {
    return bit_cast<std::uint32_t>(__half2_raw(__floats2half2_rn(low, high)));
  }
#else
  return Format::encode(low) | (std::uint32_t{Format::encode(high)} << 16);
#endif
}

template <int pack>
class RowFragment {
 public:
  static constexpr int held = held_with(pack);

  PUMICE_DEVICE_INLINE float& operator[](int element) { return values_[element]; }
  PUMICE_DEVICE_INLINE float operator[](int element) const { return values_[element]; }

  PUMICE_DEVICE_INLINE void fill(float value) {
    PUMICE_UNROLL
    for (int i = 0; i < held; ++i) values_[i] = value;
  }

  // Issues the loads. The values, zero past the tile's end, are usable after `decode`.
  PUMICE_DEVICE_INLINE void request(const rows::Operand& from, std::int64_t tile,
                                    Columns<pack> columns) {
    fill(0);
    if (from.dtype == DType::float32) {
      request_words<1>(static_cast<const float*>(from.data) + tile, columns);
    } else if constexpr (pack > 1) {
      request_words<2>(static_cast<const std::uint16_t*>(from.data) + tile, columns);
    } else {
      const std::uint16_t* halves = static_cast<const std::uint16_t*>(from.data) + tile;
      PUMICE_UNROLL
      for (int i = 0; i < held; ++i) {
        if (columns.has(i)) values_[i] = from_bits(halves[columns.of(i)]);
      }
    }
  }

  PUMICE_DEVICE_INLINE void decode(DType dtype) {
    if (dtype == DType::bfloat16) {
      decode_as<BFloat16>();
    } else if (dtype == DType::float16) {
      decode_as<Float16>();
    }
  }

  // An absent operand gives `absent` everywhere.
  PUMICE_DEVICE_INLINE void load(const rows::Operand& from, std::int64_t tile,
                                 Columns<pack> columns, float absent) {
    if (from.data == nullptr) {
      fill(absent);
      return;
    }
    request(from, tile, columns);
    decode(from.dtype);
  }

  // Rounds each value to the nearest that `dtype` holds.
  PUMICE_DEVICE_INLINE void round(DType dtype) {
    if (dtype == DType::bfloat16) round_as<BFloat16>();
    if (dtype == DType::float16) round_as<Float16>();
  }

  PUMICE_DEVICE_INLINE void store(const rows::Operand& to, std::int64_t tile,
                                  Columns<pack> columns) const {
    if (to.dtype == DType::float32) {
      store_floats(static_cast<float*>(to.data) + tile, columns);
    } else if (to.dtype == DType::bfloat16) {
      store_halves<BFloat16>(static_cast<std::uint16_t*>(to.data) + tile, columns);
    } else {
      store_halves<Float16>(static_cast<std::uint16_t*>(to.data) + tile, columns);
    }
  }

 private:
  static constexpr int floats_at_once = pack < 4 ? pack : 4;

  template <int per_word, class Storage>
  PUMICE_DEVICE_INLINE void request_words(const Storage* from, Columns<pack> columns) {
    constexpr int words = per_word == 1 ? floats_at_once : pack / 2;
    PUMICE_UNROLL
    for (int i = 0; i < held; i += words * per_word) {
      if (!columns.has(i)) continue;
      const auto loaded = load_pack<words>(reinterpret_cast<const float*>(from + columns.of(i)));
      PUMICE_UNROLL
      for (int j = 0; j < words; ++j) values_[(i / per_word) + j] = loaded.values[j];
    }
  }

  // Backwards, as two values come from each word.
  template <class Format>
  PUMICE_DEVICE_INLINE void decode_as() {
    constexpr int per_word = pack == 1 ? 1 : 2;
    PUMICE_UNROLL
    for (int i = held - 1; i >= 0; --i) {
      const std::uint32_t word = to_bits(values_[i / per_word]);
      values_[i] = Format::decode(static_cast<std::uint16_t>(word >> (16 * (i % per_word))));
    }
  }

  template <class Format>
  PUMICE_DEVICE_INLINE void round_as() {
    PUMICE_UNROLL
    for (int i = 0; i < held; i += 2) {
      const std::uint32_t word = encode_pair<Format>(values_[i], values_[i + 1]);
      values_[i] = Format::decode(static_cast<std::uint16_t>(word));
      values_[i + 1] = Format::decode(static_cast<std::uint16_t>(word >> 16));
    }
  }

  PUMICE_DEVICE_INLINE void store_floats(float* to, Columns<pack> columns) const {
    PUMICE_UNROLL
    for (int i = 0; i < held; i += floats_at_once) {
      Pack<float, floats_at_once> floats;
      PUMICE_UNROLL
      for (int j = 0; j < floats_at_once; ++j) floats.values[j] = values_[i + j];
      if (columns.has(i)) store_pack(to + columns.of(i), floats);
    }
  }

  template <class Format>
  PUMICE_DEVICE_INLINE void store_halves(std::uint16_t* to, Columns<pack> columns) const {
    PUMICE_UNROLL
    for (int i = 0; i < held; i += pack) {
      if (!columns.has(i)) continue;
      if constexpr (pack == 1) {
        to[columns.of(i)] = static_cast<std::uint16_t>(encode_pair<Format>(values_[i], 0));
      } else {
        Pack<std::uint32_t, pack / 2> words;
        PUMICE_UNROLL
        for (int j = 0; j < pack; j += 2) {
          words.values[j / 2] = encode_pair<Format>(values_[i + j], values_[i + j + 1]);
        }
        store_pack(reinterpret_cast<std::uint32_t*>(to + columns.of(i)), words);
      }
    }
  }

  float values_[held];
};

}  // namespace pumice::PUMICE_TARGET
