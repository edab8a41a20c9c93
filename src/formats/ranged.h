// Codes that count floats, from just under a block's least magnitude to its largest. Every value
// has the same relative precision, however far the others are from it.
//
//   the bits of a code's level = base + (code << shift),  and code 0 is zero
//
// The shift is the least that spans the block, so the levels are the floats with 23 - shift bits of
// mantissa. Those of one shift are among those of every smaller one: a value that does not change
// is not rounded again when its neighbours do.
#pragma once

#include <cfloat>
#include <type_traits>

#include "formats/block_code.h"

namespace pumice::PUMICE_TARGET {

// From the top, a block's word has the base's 13 high bits, 14 bits of the gain's mantissa, the
// shift less 9 in 4 bits, and the parity.
struct Grid {
  std::int32_t base;
  int shift;
  float gain;  // in [1, 2); it multiplies every level

  static constexpr std::uint32_t gain_dropped = 0x1FF;

  static PUMICE_INLINE Grid of(float word) {
    const std::uint32_t bits = to_bits(word);
    return {.base = as_signed(bits & (~0U << base_shift)),
            .shift = least_shift + as_signed((bits >> 1) & 15),
            .gain = from_bits(one_bits | ((bits << 4) & mantissa_mask & ~gain_dropped))};
  }

  [[nodiscard]] PUMICE_INLINE float word() const {
    return with_parity(as_unsigned(base | ((shift - least_shift) << 1)) |
                       ((to_bits(gain) & mantissa_mask) >> 4));
  }

  // For levels between two magnitudes, which are given by their bits.
  template <int code_bits>
  static PUMICE_INLINE Grid spanning(std::int32_t largest, std::int32_t least) {
    constexpr int last_code = (1 << code_bits) - 1;
    const auto base_at = [&](int shift) {
      return ((least >> shift) - 1) << shift & (~0U << base_shift);
    };
    const int span_bits = as_signed(to_bits(to_float(largest - least)) >> 23) - 126;
    int shift = max(span_bits - code_bits, max(base_shift + 1 - code_bits, least_shift));
    shift = min(shift, greatest_shift);
    PUMICE_UNROLL
    for (int attempt = 0; attempt < 2; ++attempt) {
      const bool fits = largest - as_signed(base_at(shift)) <= std::int64_t{last_code} << shift;
      shift += fits || shift == greatest_shift ? 0 : 1;
    }
    std::int32_t base = as_signed(base_at(shift));
    if constexpr (code_bits == 4) {
      const std::int32_t lowest = (((largest - 1) >> shift) + 1 - last_code) * (1 << shift);
      base = max(base, (lowest + (1 << base_shift) - 1) & -(1 << base_shift));
    }
    return {.base = base, .shift = shift, .gain = 1};
  }

  // Its bits.
  template <class I>
  [[nodiscard]] PUMICE_INLINE I level(I code) const {
    return as_signed((as_unsigned(code) << shift) + as_unsigned(base));
  }

  // It takes the noise's high bits. What lies under the base gets a negative code.
  template <class F>
  [[nodiscard]] PUMICE_INLINE Int<F> code(F level, UInt<F> noise) const {
    return as_signed(to_bits(level) + ((noise >> (32 - shift)) - as_unsigned(base))) >> shift;
  }

 private:
  static constexpr int base_shift = 19;
  static constexpr int least_shift = 9;
  // Levels are at most a factor of 4 apart. Only 4-bit codes run out of range that way.
  static constexpr int greatest_shift = 24;
};

// Signed values, with the interface of formats/tapered.h.
struct Ranged16 {
  using Code = std::int16_t;
  static constexpr int noise_period = short_noise_period;
  // Smaller magnitudes are stored as zero.
  static constexpr float smallest = 0x1p-124F;

  static PUMICE_INLINE Fitted<Grid> fit(const Block& block) {
    const Grid grid =
        Grid::spanning<15>(magnitude_bits(block.largest), magnitude_bits(block.least));
    return {.word = grid.word(), .encoder = grid};
  }

  template <class F>
  static PUMICE_INLINE F decode(Int<F> code, float word) {
    const Int<F> level =
        min(Grid::of(word).level(max(code, -code)), broadcast<Int<F>>(infinity_bits - 1));
    return from_bits(as_unsigned(select(code == 0, code, level)) | (as_unsigned(code) & sign_bit));
  }

  template <class F>
  static PUMICE_INLINE Int<F> encode(F x, Grid grid, UInt<F> noise) {
    return with_sign_of(max(grid.code(abs(x), noise), Int<F>{}), as_signed(to_bits(x)));
  }
};

// Divisors, by their square roots, which have half the range: value = (level * gain)^2.
//
// The gain decays as the divisors do, so that only their growth is rounded. Were a decay rounded,
// nothing would pull its errors back, and after a spike some elements would recover thousands of
// steps early or late.
template <int bits>
struct RangedRoot {
  using Code = std::conditional_t<bits == 16, std::int16_t, std::uint8_t>;
  static constexpr int code_bits = bits;
  static constexpr int noise_period = short_noise_period;
  static constexpr float smallest = FLT_MIN;
  static constexpr float smallest_root = 0x1p-63F;

  struct Encoder {
    Grid grid;
    float inverse_gain;
  };

  // `block` has the least and the largest root.
  static PUMICE_INLINE Fitted<Encoder> fit_roots(const Block& block) {
    const float decayed = Grid::of(block.old_word).gain * block.root_kept;
    const std::uint32_t rounded =
        (to_bits(decayed) + (block.noise & Grid::gain_dropped)) & ~Grid::gain_dropped;
    // The gain's own rounding, by 2^-14, moves the values rather than their codes.
    const float inverse = 1 / from_bits(to_bits(decayed) + one_bits - (rounded & ~mantissa_mask));
    Grid grid = Grid::spanning<bits == 16 ? 15 : bits>(magnitude_bits(block.largest * inverse),
                                                       magnitude_bits(block.least * inverse));
    grid.gain = from_bits(one_bits | (rounded & mantissa_mask));
    return {.word = grid.word(), .encoder = {.grid = grid, .inverse_gain = inverse}};
  }
  static PUMICE_INLINE Fitted<Encoder> fit(Block block) {
    block.largest = sqrt(block.largest);
    block.least = sqrt(block.least);
    return fit_roots(block);
  }

  template <class F>
  static PUMICE_INLINE F decode_root(Int<F> code, Grid grid) {
    return from_bits(as_unsigned(unless_zero(grid.level(code), code))) * grid.gain;
  }
  template <class F>
  static PUMICE_INLINE F decode(Int<F> code, float word) {
    const F root = decode_root<F>(code, Grid::of(word));
    return min(root * root, broadcast<F>(FLT_MAX));
  }

  // A negative code stands for zero, which a saturating store makes of it.
  template <class F>
  static PUMICE_INLINE Int<F> encode_root(F root, const Encoder& encoder, UInt<F> noise) {
    // A step divides by the root, so unbiased noise in it would lengthen steps: by a tenth with two
    // levels in a binade. Rounding up a little more often, by an eighth of the spacing, evens it.
    const UInt<F> upwards = noise + (~noise >> (26 - encoder.grid.shift));
    const Int<F> code = encoder.grid.code(root * encoder.inverse_gain, upwards);
    if constexpr (bits > 4) return code;
    // Out of range, a divisor must be too large rather than zero: its steps then err short.
    return max(code, min(magnitude_bits(root), broadcast<Int<F>>(1)));
  }
  template <class F>
  static PUMICE_INLINE Int<F> encode(F x, const Encoder& encoder, UInt<F> noise) {
    return max(encode_root(sqrt(abs(x)), encoder, noise), Int<F>{});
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
