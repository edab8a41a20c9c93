// Codes that count floats, from just under a block's least magnitude to its largest. Every value
// has the same relative precision, however far the others are from it.
//
//   bits of the magnitude = base + (code << shift),  and code 0 is zero
//
// The block's word is `base`, a multiple of 2^shift, plus 2 * shift and a parity bit. The shift is
// the least that spans the block, so the levels are the floats with 23 - shift bits of mantissa.
// Those of one shift are among those of every smaller one: a value that does not change is not
// rounded again when its neighbours do.
#pragma once

#include <cfloat>
#include <type_traits>

#include "formats/block_code.h"

namespace pumice::PUMICE_TARGET {

struct Grid {
  std::int32_t base;
  int shift;

  static PUMICE_INLINE Grid of(float word) {
    const std::int32_t bits = as_signed(to_bits(word));
    return {.base = bits & ~0xFF, .shift = (bits >> 1) & 31};
  }

  // For codes of `code_bits` bits, and magnitudes given by their bits.
  template <int code_bits>
  static PUMICE_INLINE float word_for(std::int32_t largest, std::int32_t least) {
    constexpr int last_code = (1 << code_bits) - 1;
    const auto top = [&](int shift) { return ((largest - 1) >> shift) + 1; };
    const int span_bits = as_signed(to_bits(to_float(largest - least)) >> 23) - 126;
    int shift = max(span_bits - code_bits, least_shift);
    shift += top(shift) - (least >> shift) >= last_code ? 1 : 0;
    shift = min(shift, greatest_shift);
    const std::int32_t base = max((least >> shift) - 1, top(shift) - last_code);
    return with_parity(as_unsigned((base << shift) | (shift << 1)));
  }

  // The bits of a code's magnitude.
  template <class I>
  [[nodiscard]] PUMICE_INLINE I level(I code) const {
    return as_signed((as_unsigned(code) << shift) + as_unsigned(base));
  }

  // It takes the noise's high bits. What lies under the base gets a negative code.
  template <class F>
  [[nodiscard]] PUMICE_INLINE Int<F> code(F magnitude, UInt<F> noise) const {
    return as_signed(to_bits(magnitude) + ((noise >> (32 - shift)) - as_unsigned(base))) >> shift;
  }

 private:
  // Leaves the word's low byte free.
  static constexpr int least_shift = 8;
  // Levels are at most a factor of 4 apart. Only 4-bit codes run out of range that way.
  static constexpr int greatest_shift = 24;
};

// Signed values, with the interface of formats/tapered.h.
struct Ranged16 {
  using Code = std::int16_t;
  static constexpr NoiseKind noise_kind = NoiseKind::even_in_time;
  // Smaller magnitudes are stored as zero.
  static constexpr float smallest = 0x1p-124F;

  static PUMICE_INLINE float scale_for(float largest, float least) {
    return Grid::word_for<15>(magnitude_bits(largest), magnitude_bits(least));
  }

  template <class F>
  static PUMICE_INLINE F decode(Int<F> code, float word) {
    const Int<F> level =
        min(Grid::of(word).level(max(code, -code)), broadcast<Int<F>>(infinity_bits - 1));
    return from_bits(as_unsigned(select(code == 0, code, level)) | (as_unsigned(code) & sign_bit));
  }

  static PUMICE_INLINE Grid inverse_of(float word) { return Grid::of(word); }

  template <class F>
  static PUMICE_INLINE Int<F> encode(F x, Grid grid, UInt<F> noise) {
    return with_sign_of(max(grid.code(abs(x), noise), Int<F>{}), as_signed(to_bits(x)));
  }
};

// Divisors, by their square roots. Those have half the range, and rounding them without bias leaves
// the median step, which divides by one, as long as it should be.
template <int bits>
struct RangedRoot {
  using Code = std::conditional_t<bits == 16, std::int16_t, std::uint8_t>;
  static constexpr int code_bits = bits;
  static constexpr NoiseKind noise_kind = NoiseKind::even_in_time;
  static constexpr float smallest = FLT_MIN;
  static constexpr float smallest_root = 0x1p-63F;

  static PUMICE_INLINE float word_for_roots(std::int32_t largest, std::int32_t least) {
    return Grid::word_for<bits == 16 ? 15 : bits>(largest, least);
  }
  static PUMICE_INLINE float scale_for(float largest, float least) {
    return word_for_roots(magnitude_bits(sqrt(largest)), magnitude_bits(sqrt(least)));
  }

  template <class F>
  static PUMICE_INLINE F decode_root(Int<F> code, Grid grid) {
    return from_bits(as_unsigned(unless_zero(grid.level(code), code)));
  }
  template <class F>
  static PUMICE_INLINE F decode(Int<F> code, float word) {
    const F root = decode_root<F>(code, Grid::of(word));
    return min(root * root, broadcast<F>(FLT_MAX));
  }

  static PUMICE_INLINE Grid inverse_of(float word) { return Grid::of(word); }

  // A negative code stands for zero, which a saturating store makes of it.
  template <class F>
  static PUMICE_INLINE Int<F> encode_root(F root, Grid grid, UInt<F> noise) {
    const Int<F> code = grid.code(root, noise);
    if constexpr (bits > 4) return code;
    // Out of range, a divisor must be too large rather than zero: its steps then err short.
    return max(code, min(magnitude_bits(root), broadcast<Int<F>>(1)));
  }
  template <class F>
  static PUMICE_INLINE Int<F> encode(F x, Grid grid, UInt<F> noise) {
    return max(encode_root(sqrt(abs(x)), grid, noise), Int<F>{});
  }
};

// Finds the least magnitude that is not under `floor`.
template <class F>
class LeastMagnitude {
 public:
  PUMICE_INLINE explicit LeastMagnitude(float floor) : floor_(magnitude_bits(floor)) {}

  // The difference reverses the order, for `reduce_max` and `warp_max`, and overflows into the
  // negative numbers under the floor.
  PUMICE_INLINE void add(F magnitude) {
    best_ = max(best_, as_signed(offset() - to_bits(magnitude)));
  }
  [[nodiscard]] PUMICE_INLINE Int<F> partial() const { return best_; }

  // From the greatest of all partial results. It is the floor if no magnitude reached that.
  [[nodiscard]] PUMICE_INLINE std::int32_t bits(std::int32_t greatest) const {
    return greatest < 0 ? floor_ : as_signed(offset() - as_unsigned(greatest));
  }

 private:
  [[nodiscard]] PUMICE_INLINE std::uint32_t offset() const { return ~sign_bit + floor_; }

  std::int32_t floor_;
  Int<F> best_ = broadcast<Int<F>>(-1);
};

}  // namespace pumice::PUMICE_TARGET
