// A moment with random contents, which is decoded by the formulas that define its code.
#pragma once

#include <gtest/gtest.h>

#include <bit>
#include <vector>

#include "formats/levels.h"
#include "optim/tensors.h"
#include "support/floats.h"

namespace pumice::test {

class StoredMoment {
 public:
  StoredMoment(optim::Codec codec, bool is_divisor, int count, int block_size, Draws& draws)
      : codec_(codec),
        format_(&optim::format_of("test", codec)),
        levels_(codec),
        count_(count),
        block_size_(block_size) {
    if (!coded()) {
      floats_.resize(count);
      for (float& x : floats_) x = is_divisor ? std::abs(draws.value()) : draws.value();
      return;
    }
    const int bits = format_->value_bits;
    const int last = is_ranged() ? last_ranged_code() : levels_.last_code();
    const int signed_first = is_ranged() ? -last : levels_.first_code;
    const int divisor_first = is_ranged() ? 1 : levels_.zero_code();
    const int first = is_divisor ? divisor_first : signed_first;
    bytes_.resize(((count * bits) + 7) / 8);
    for (int i = 0; i < count; ++i) {
      const int code = draws.between(first, last) & ((1 << bits) - 1);
      bytes_[i * bits / 8] |= code << (i * bits % 8);
      if (bits == 16) bytes_[(2 * i) + 1] = code >> 8;
    }
    floats_.resize(block_size == 0 ? 1 : (count + block_size - 1) / block_size);
    for (float& word : floats_) {
      // A ranged code spans the four binades from 1/16, times its gain.
      const std::uint32_t shift = 25 - std::bit_width(static_cast<unsigned>(last));
      const std::uint32_t gain = is_divisor ? draws.between(0, 16383) : 0;
      word = is_ranged() ? std::bit_cast<float>((123U << 23) + (gain << 5) + ((shift - 9) << 1))
                         : (draws.value() + 2.5F) / levels_.values.back();
    }
  }

  [[nodiscard]] bool coded() const { return codec_ != optim::Codec::float32; }
  [[nodiscard]] bool is_relative() const { return format_->is_relative && is_signed(); }

  [[nodiscard]] optim::Moment moment() {
    if (!coded()) return {.values = buffer_of(floats_, DType::float32)};
    return {.codec = codec_,
            .values = {.data = bytes_.data(),
                       .count = format_->value_count(count_),
                       .dtype = format_->coding(is_signed()).dtype},
            .scales = buffer_of(floats_, DType::float32),
            .block_size = block_size_};
  }

  [[nodiscard]] double at(int i) const { return coded() ? value_of(code(i), i) : floats_[i]; }

  // Each code is next to its exact value, under a word that just covers the block. `units` are what
  // a relative mean is divided by, and else ones.
  void expect_holds(const std::vector<double>& exact, const std::vector<double>& units) const {
    std::vector<double> largest(floats_.size());
    std::vector<double> least(floats_.size(), INFINITY);
    std::vector<double> margin(floats_.size());
    for (int i = 0; i < count_; ++i) {
      const double wanted = exact[i] / units[i];
      const double slack = 5e-6 * (1 + std::abs(exact[i])) / units[i];
      if (!coded()) {
        ASSERT_TRUE(!std::isfinite(wanted) || std::abs(floats_[i] - wanted) <= slack)
            << "element " << i << " is " << floats_[i] << ", not " << wanted;
        continue;
      }
      ASSERT_TRUE(wanted == 0 ? at(i) == 0 : is_neighbour(i, wanted, slack))
          << "element " << i << " is " << at(i) << ", not " << wanted;
      const int block = block_of(i);
      if (wanted != 0) least[block] = std::min(least[block], std::abs(wanted));
      if (std::abs(wanted) < largest[block]) continue;
      largest[block] = std::abs(wanted);
      margin[block] = 1e-5 * ((0.1 / units[i]) + largest[block]);
    }
    for (std::size_t block = 0; coded() && block < largest.size(); ++block) {
      if (!is_ranged()) {
        ASSERT_NEAR(floats_[block] * levels_.values.back(), largest[block], margin[block] + 1e-20);
      } else if (largest[block] > 0) {
        // The grid is within a factor of 3 of the finest that spans the block.
        const double binades = std::log2(largest[block] / least[block]) / (is_signed() ? 1 : 2);
        const double spacing = std::ldexp(1, RangedWord(floats_[block]).shift - 23);
        ASSERT_LE(spacing * last_ranged_code(), 3 * (binades + 1));
      }
    }
  }

  void expect_same_bits(const StoredMoment& other) const {
    EXPECT_TRUE(same_floats(floats_, other.floats_));
    EXPECT_TRUE(bytes_ == other.bytes_);
  }

 private:
  [[nodiscard]] bool is_signed() const { return codec_ == format_->signed_moment.codec; }
  [[nodiscard]] bool is_ranged() const {
    using enum optim::Codec;
    return codec_ == root4 || codec_ == root8 || codec_ == root16 || codec_ == ranged16;
  }
  [[nodiscard]] int last_ranged_code() const {
    return (1 << std::min(format_->value_bits, 15)) - 1;
  }
  [[nodiscard]] int code(int i) const {
    const int bits = format_->value_bits;
    int code = (bytes_[i * bits / 8] >> (i * bits % 8)) & ((1 << bits) - 1);
    if (bits == 16) code += bytes_[(2 * i) + 1] << 8;
    const bool wraps = is_signed() && !format_->has_table && code >= 1 << (bits - 1);
    return wraps ? code - (1 << bits) : code;
  }
  [[nodiscard]] double value_of(int code, int i) const {
    const float word = floats_[block_of(i)];
    if (!is_ranged()) return levels_.of(code) * word;
    const double level = RangedWord(word).level(code);
    return is_signed() ? level : level * std::abs(level);
  }
  [[nodiscard]] bool is_neighbour(int i, double wanted, double slack) const {
    const double word = floats_[block_of(i)];
    if (!is_ranged()) return levels_.is_neighbour(code(i), wanted / word, slack / word);
    // A gain's rounding moves a root by up to 2^-14.
    slack += is_signed() ? 0 : 0x1p-12 * wanted;
    return code(i) != 0 && value_of(code(i) - 1, i) < wanted + slack &&
           value_of(code(i) + 1, i) > wanted - slack;
  }
  [[nodiscard]] int block_of(int i) const { return block_size_ == 0 ? 0 : i / block_size_; }

  optim::Codec codec_;
  const optim::StateFormat* format_;
  Levels levels_;
  int count_;
  int block_size_;
  std::vector<std::uint8_t> bytes_;
  std::vector<float> floats_;  // the values, or else the codes' scales
};

}  // namespace pumice::test
