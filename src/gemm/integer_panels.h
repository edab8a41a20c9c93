// Products of bfloat16 operands in 16-bit integers, of which x86 multiplies twice as many at once.
//
// Each run of a line is scaled by a power of two and rounded. All but its small values are then
// exact, since they have eight significant bits of the fourteen. A run's products are summed
// exactly in int32, and scaled back into the float32 sums. gemm/error_check.h decides whether what
// the small values lost is negligible.
#pragma once

#include "formats/noise.h"
#include "gemm/error_check.h"
#include "gemm/float_panels.h"

#if defined(PUMICE_TARGET_AVX2) || defined(PUMICE_TARGET_AVX512)
#define PUMICE_HAS_INTEGER_PANELS

namespace pumice::PUMICE_TARGET {

using Words = decltype(raw(Ints{}));

PUMICE_INLINE Words load_words(const float* from) { return bit_cast<Words>(load(from)); }
// Copied as an integer: the arithmetic of a float's broadcast could change a NaN's bits.
PUMICE_INLINE Words broadcast_word(const float* from) {
  std::int32_t word = 0;
  memcpy(&word, from, sizeof word);
  return raw(broadcast<Ints>(word));
}

// Adds four values' products to a tile, in one instruction for each two.
struct VnniProducts {
  static constexpr bool needs_corrections = false;

  template <int height, int vectors, int right_width>
  static PUMICE_INLINE void add(Words (&sums)[height][vectors], const float* left,
                                const float* right) {
    PUMICE_UNROLL
    for (int pair = 0; pair < 2; ++pair, left += left_panel_width, right += right_width) {
      Words line[vectors];
      PUMICE_UNROLL
      for (std::int64_t v = 0; v < vectors; ++v) line[v] = load_words(right + (v * lanes));
      PUMICE_UNROLL
      for (int r = 0; r < height; ++r) {
        const Words factor = broadcast_word(left + r);
        PUMICE_UNROLL
        for (int v = 0; v < vectors; ++v) add_pairs(sums[r][v], factor, line[v]);
      }
    }
  }

  // In assembly, so that the rest of this target runs on processors without the instruction.
  template <class Vector>
  static PUMICE_INLINE void add_pairs(Vector& sum, Vector a, Vector b) {
#ifdef PUMICE_TARGET_AVX512
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#endif
  }
};

#ifdef PUMICE_TARGET_AVX2
// The same by Winograd's identity a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1, whose last
// two terms are the packed corrections. It trades half of the multiplications for additions, which
// any vector unit can do: on Zen 3, 1.8 times the rate of FMA where plain vpmaddwd reaches 1.6.
struct WinogradProducts {
  static constexpr bool needs_corrections = true;

  template <int height, int vectors, int right_width>
  static PUMICE_INLINE void add(Words (&sums)[height][vectors], const float* left,
                                const float* right) {
    static_assert(vectors == 2);
    const Words first[] = {load_words(right), load_words(right + lanes)};
    const Words second[] = {load_words(right + right_width),
                            load_words(right + right_width + lanes)};
    PUMICE_UNROLL
    for (int r = 0; r < height; ++r) {
      Words a0 = broadcast_word(left + r);
      Words a1 = broadcast_word(left + left_panel_width + r);
      Words t0;
      Words t1;
      // All sixteen registers are in use, and a compiler's order is a quarter slower.
      asm volatile(
          "vpaddw %[b10], %[a0], %[t0]\n vpaddw %[b00], %[a1], %[t1]\n"
          "vpmaddwd %[t1], %[t0], %[t0]\n"
          "vpaddw %[b11], %[a0], %[a0]\n vpaddw %[b01], %[a1], %[a1]\n"
          "vpmaddwd %[a1], %[a0], %[a0]\n"
          "vpaddd %[t0], %[s0], %[s0]\n vpaddd %[a0], %[s1], %[s1]"
          : [s0] "+x"(sums[r][0]), [s1] "+x"(sums[r][1]), [a0] "+x"(a0), [a1] "+x"(a1),
            [t0] "=&x"(t0), [t1] "=&x"(t1)
          : [b00] "x"(first[0]), [b01] "x"(first[1]), [b10] "x"(second[0]), [b11] "x"(second[1]));
    }
  }

  static PUMICE_INLINE UInts correction(UInts first, UInts second) {
    return bit_cast<UInts>(_mm256_madd_epi16(bit_cast<Words>(first), bit_cast<Words>(second)));
  }
};
#endif

// Added before rounding, so that the losses are independent whatever the values are. Rounded to
// nearest, equal values or a softmax's tail would all lose in one direction. An integer stays as it
// is, and the offsets depend only on the depth, so equal rows give equal results.
class Dither {
 public:
  constexpr Dither() {
    for (std::uint64_t i = 0; i < 2 * starts; ++i) {
      offsets_[i] = (static_cast<float>(derive_key(0, i) >> 55) - 255.5F) / 512;
    }
  }

  static PUMICE_INLINE const float* for_run(std::int64_t first_depth) {
    static constexpr Dither dither;
    return dither.offsets_ + (derive_key(1, first_depth) % starts);
  }

 private:
  static constexpr std::uint64_t starts = 2 * run_length;
  float offsets_[2 * starts]{};
};

template <class Products>
struct IntegerPanels {
  static constexpr bool is_exact = false;
  static constexpr int vectors = lanes < 16 ? 2 : 3;
  static constexpr std::int64_t runs_a_step = lanes < 16 ? 3 : 1;
  // A run of a panel starts with these rows, and goes on with one for each pair of values.
  enum Row : std::uint8_t { step_row, correction_row, first_pair_row };
  static constexpr std::int64_t words_a_run = first_pair_row + (run_length / 2);

  static PUMICE_INLINE void pack(float* to, std::int64_t width, const Stage& stage,
                                 std::int64_t line, std::int64_t depth, Fetcher& fetcher,
                                 RunSummary* summaries) {
    const float* dither = Dither::for_run(stage.first_depth());
    pack_run(
        to, width, [&](std::int64_t k) { return stage.at(k, line); },
        [dither](std::int64_t k) { return dither[k]; }, depth, fetcher, summaries);
  }

  // `at(k)` is a vector of lines at that depth, and `dither(k)` is added to it.
  template <class At, class Offsets, class Between>
  static PUMICE_INLINE void pack_run(float* to, std::int64_t width, const At& at,
                                     const Offsets& dither, std::int64_t depth, Between& fetcher,
                                     RunSummary* summaries) {
    const Scaling scaling = scaling_of(at, depth);
    UInts corrections{};
    Floats largest_loss{};
    for (std::int64_t k = 0; k < depth; k += 4) {
      fetcher();
      // Adding this rounds to an integer, and leaves it in the low bits.
      constexpr float shifter = 0x1.8p23F;
      UInts bits[4];
      Floats lost[4];
      PUMICE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Floats scaled = at(k + i) * scaling.factor;
        const Floats shifted = (scaled + dither(k + i)) + shifter;
        bits[i] = to_bits(shifted);
        lost[i] = scaled - (shifted - shifter);
      }
      largest_loss = max(largest_loss, max(max(abs(lost[0]), abs(lost[1])),  //
                                           max(abs(lost[2]), abs(lost[3]))));
      const UInts first = (bits[0] & 0xFFFFU) | (bits[1] << 16);
      const UInts second = (bits[2] & 0xFFFFU) | (bits[3] << 16);
      store(to + ((first_pair_row + (k / 2)) * width), from_bits(first));
      store(to + ((first_pair_row + (k / 2) + 1) * width), from_bits(second));
      if constexpr (Products::needs_corrections) corrections -= Products::correction(first, second);
    }
    const Floats step = 1.0F / scaling.factor;
    store(to + (step_row * width), step);
    store(to + (correction_row * width), from_bits(corrections));

    // A fraction f has the variance f (1 - f): a sixth on average, and a quarter at most.
    const Floats variance = min(largest_loss, broadcast<Floats>(0.2F));
    for (int i = 0; i < lanes; ++i) {
      // NaN fails every check, and sends the block to float32 arithmetic.
      const double unit = scaling.in_range[i] != 0 ? step[i] : __builtin_nan("");
      summaries[i] = {variance[i] * unit * unit, scaling.squares[i] * unit * unit};
    }
  }

  // A panel's unused vectors hold zeros or stale values, whose sums nobody reads.
  template <int used_vectors>
  static PUMICE_INLINE void add_tile(float* sums, const float* left, const float* right,
                                     std::int64_t depth) {
    constexpr int height = product_tile_height;
    constexpr int right_width = vectors * lanes;
    for (; depth > 0; depth -= run_length) {
      const auto of_left = [&](std::int64_t row, int r) {
        return broadcast<Floats>(left[(row * left_panel_width) + r]);
      };
      const auto of_right = [&](std::int64_t row, std::int64_t v) {
        return load(right + (row * right_width) + (v * lanes));
      };
      Words exact[height][vectors] = {};
      if constexpr (Products::needs_corrections) {
        each_sum([&](int r, int v) {
          exact[r][v] =
              bit_cast<Words>(bit_cast<UInts>(broadcast_word(
                                  left + (std::int64_t{correction_row} * left_panel_width) + r)) +
                              to_bits(of_right(correction_row, v)));
        });
      }
      const std::int64_t end = first_pair_row + (smaller(depth, run_length) / 2);
#pragma GCC unroll 2
      for (std::int64_t row = first_pair_row; row < end; row += 2) {
        Products::template add<height, vectors, right_width>(exact, left + (row * left_panel_width),
                                                             right + (row * right_width));
      }
      each_sum([&](int r, std::int64_t v) {
        float* sum = sums + (r * block_columns) + (v * lanes);
        store(sum, fma(to_float(ints(exact[r][v])) * of_left(step_row, r), of_right(step_row, v),
                       load(sum)));
      });
      left += words_a_run * left_panel_width;
      right += words_a_run * right_width;
    }
  }

 private:
  struct Scaling {
    Floats factor;
    Floats squares;  // of the scaled values
    Ints in_range;
  };

  template <class Visit>
  static PUMICE_INLINE void each_sum(const Visit& visit) {
    PUMICE_UNROLL
    for (int r = 0; r < product_tile_height; ++r) {
      PUMICE_UNROLL
      for (int v = 0; v < vectors; ++v) visit(r, v);
    }
  }

  // Values stay below 2^14, so that Winograd's sums fit in 16 bits. The sum of their squares stays
  // below 2^31, and so, by the Cauchy-Schwarz inequality, does the product of any two runs.
  template <class At>
  static PUMICE_INLINE Scaling scaling_of(const At& at, std::int64_t depth) {
    Ints largest = broadcast<Ints>(as_signed(to_bits(0x1p-100F)));
    for (std::int64_t k = 0; k < depth; k += 2) {
      largest = max(largest, max(magnitude_bits(at(k)), magnitude_bits(at(k + 1))));
    }
    const Floats widest = 0x1p13F / from_bits(as_unsigned(largest & infinity_bits));
    Floats squares[4]{};
    for (std::int64_t k = 0; k < depth; k += 4) {
      PUMICE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Floats scaled = at(k + i) * widest;
        squares[i] = fma(scaled, scaled, squares[i]);
      }
    }
    // Under 2^31 by enough for the rounding of every value.
    constexpr float most = 2.13e9F;
    const Floats total = (squares[0] + squares[1]) + (squares[2] + squares[3]);
    const Ints excess = as_signed(to_bits(total / most) >> 23) - 127;
    const Ints halvings = max((excess + 2) >> 1, Ints{});
    const Floats shrink = from_bits(as_unsigned(127 - halvings) << 23);
    return {.factor = widest * shrink,
            .squares = total * shrink * shrink,
            .in_range = largest < as_signed(to_bits(0x1p100F))};
  }
};

}  // namespace pumice::PUMICE_TARGET

#endif
