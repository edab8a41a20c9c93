// Arrays of the three floating dtypes, and their error against a reference in double.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "pumice/tensor.h"

namespace pumice::test {

using Values = std::vector<double>;

// Multiples of 1/32 up to 2, which all three formats hold exactly, and so do their sums.
inline Values draw(std::int64_t count, unsigned seed, int least = -64) {
  std::mt19937 generator(seed);
  Values values(count);
  for (double& value : values)
    value = (least + static_cast<int>(generator() % (65 - least))) / 32.0;
  return values;
}

// Exactly as large as its elements, so that a sanitizer sees any overrun.
class Array {
 public:
  Array(std::int64_t count, DType dtype) : dtype_(dtype), words_(count * size_of(dtype) / 2) {}
  Array(const Values& values, DType dtype) : Array(std::ssize(values), dtype) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(values[i]));
      const std::uint32_t half = ((bits >> 16) & 0x8000) | (((bits >> 13) - (112 << 10)) & 0x7FFF);
      if (dtype == DType::float32) std::memcpy(&words_[2 * i], &bits, sizeof bits);
      if (dtype == DType::bfloat16) words_[i] = bits >> 16;
      if (dtype == DType::float16) words_[i] = values[i] == 0 ? 0 : half;
    }
  }

  [[nodiscard]] std::int64_t count() const { return std::ssize(words_) * 2 / size_of(dtype_); }
  Buffer buffer() { return {words_.data(), count(), dtype_}; }
  TensorView view() { return TensorView::contiguous(words_.data(), dtype_, {count()}); }
  TensorView view(std::initializer_list<std::int64_t> sizes) {
    return TensorView::contiguous(words_.data(), dtype_, sizes);
  }

  [[nodiscard]] std::vector<float> floats() const {
    std::vector<float> result(count());
    for (std::size_t i = 0; i < result.size(); ++i) {
      const std::uint32_t word = words_[i];
      const auto exponent = static_cast<int>((word >> 10) & 31);
      const auto mantissa = static_cast<float>((word & 1023) + (exponent > 0 ? 1024 : 0));
      const float half =
          std::ldexp(word >> 15 != 0 ? -mantissa : mantissa, std::max(exponent, 1) - 25);
      result[i] = dtype_ == DType::float16 ? half : std::bit_cast<float>(word << 16);
      if (dtype_ == DType::float32) std::memcpy(&result[i], &words_[2 * i], sizeof(float));
    }
    return result;
  }

  // Relative to the norm of `expected`, in units of a few roundings of the dtype.
  [[nodiscard]] double error_from(const Values& expected) const {
    const std::vector<float> actual = floats();
    double difference = 0;
    double size = 1e-6;
    for (std::size_t i = 0; i < actual.size(); ++i) {
      difference += (actual[i] - expected[i]) * (actual[i] - expected[i]);
      size += expected[i] * expected[i];
    }
    const double unit = dtype_ == DType::bfloat16 ? 4e-3 : 5e-4;
    return std::sqrt(difference / size) / (dtype_ == DType::float32 ? 1e-6 : unit);
  }

 private:
  DType dtype_;
  std::vector<std::uint16_t> words_;
};

// Calls `body(dtype, width)` for widths around a vector, a tile and a block's tile.
template <class Body>
void for_each_dtype_and_width(const Body& body) {
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
    for (const std::int64_t width : {1, 7, 17, 32, 33, 100, 2051}) {
      SCOPED_TRACE(to_string(dtype) + " of width " + std::to_string(width));
      body(dtype, width);
    }
  }
}

}  // namespace pumice::test
