// As trainee.h, for a parameter whose weight, gradient and moments are small floats under scales.
#pragma once

#include <gtest/gtest.h>

#include <cstring>
#include <vector>

#include "optim/engine/step.h"
#include "optim/rules/reference.h"
#include "optim/tensors.h"
#include "support/floats.h"

namespace pumice::test {

// A sign bit, an exponent and a mantissa, as the standards describe them.
struct SmallFloat {
  int bytes;
  int mantissa_bits;
  int bias;
  double largest;
  optim::Codec signed_codec;
  optim::Codec positive_codec;
  optim::Encoding encoding;

  [[nodiscard]] int sign_bit() const { return 1 << ((8 * bytes) - 1); }
  [[nodiscard]] double value(int code) const {
    const int exponent = (code & (sign_bit() - 1)) >> mantissa_bits;
    const int mantissa =
        (code & ((1 << mantissa_bits) - 1)) + (exponent > 0 ? 1 << mantissa_bits : 0);
    const double magnitude = std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
    return (code & sign_bit()) != 0 ? -magnitude : magnitude;
  }
  [[nodiscard]] double spacing(double x) const {
    return std::ldexp(1, (x == 0 ? 1 - bias : std::max(std::ilogb(x), 1 - bias)) - mantissa_bits);
  }
  // The least power of two under which `amax` fits.
  [[nodiscard]] double scale_for(double amax) const {
    return amax == 0 ? 1 : std::exp2(std::ceil(std::log2(amax / largest)));
  }
};

constexpr SmallFloat e4m3{
    1, 3, 7, 448, optim::Codec::e4m3_signed, optim::Codec::e4m3_positive, optim::Encoding::e4m3};
constexpr SmallFloat e5m2{
    1, 2, 15, 57344, optim::Codec::e5m2_signed, optim::Codec::e5m2_positive, optim::Encoding::e5m2};
constexpr SmallFloat half{2,
                          10,
                          15,
                          65504,
                          optim::Codec::float16_signed,
                          optim::Codec::float16_positive,
                          optim::Encoding::plain};

// Codes under one scale for each `block` of them; or plain floats, if there is no format.
struct ScaledValues {
  const SmallFloat* format;
  int count;
  int block;
  std::vector<std::uint8_t> bytes;
  std::vector<float> scales;

  // Values are within (-2, 2), and spread over all of the format's binades.
  ScaledValues(const SmallFloat* wanted, int elements, int block_size, bool positive, Draws& draws)
      : format(wanted), count(elements), block(block_size), bytes(std::size_t{1} * count * size()) {
    for (int i = 0; i < count; ++i) {
      if (format == nullptr) {
        const float value = positive ? std::abs(draws.value()) : draws.value();
        std::memcpy(&bytes[std::size_t{4} * i], &value, 4);
        continue;
      }
      const int top = format->sign_bit() - 1 - (1 << format->mantissa_bits);
      const int low = i % 4 == 0 ? 0 : top - (4 << format->mantissa_bits);
      set_code(i,
               draws.between(low, top) | (positive ? 0 : draws.between(0, 1) * format->sign_bit()));
    }
    if (format == nullptr) return;
    scales.resize(block == 0 ? 1 : (count + block - 1) / block);
    for (float& scale : scales) scale = std::ldexp(1.0F, -format->bias - draws.between(0, 1));
  }

  [[nodiscard]] int size() const { return format == nullptr ? 4 : format->bytes; }
  [[nodiscard]] DType dtype() const {
    if (format == nullptr) return DType::float32;
    return size() == 2 ? DType::float16 : DType::uint8;
  }
  [[nodiscard]] int block_of(int i) const { return block == 0 ? 0 : i / block; }
  [[nodiscard]] int code(int i) const {
    int bits = 0;
    std::memcpy(&bits, &bytes[std::size_t{1} * i * size()], size());
    return bits;
  }
  void set_code(int i, int bits) {
    std::memcpy(&bytes[std::size_t{1} * i * size()], &bits, size());
  }
  [[nodiscard]] double at(int i) const {
    if (format == nullptr) return std::bit_cast<float>(code(i));
    const double value = format->value(code(i));
    return std::abs(value) > format->largest ? NAN : value * scales[block_of(i)];
  }
  [[nodiscard]] double spacing(int i, double x) const {
    if (format == nullptr) return 0;
    const double scale = scales[block_of(i)];
    return format->spacing(x / scale) * scale;
  }
  [[nodiscard]] double largest_finite() const {
    double largest = 0;
    for (int i = 0; i < count; ++i) largest = std::fmax(largest, std::abs(at(i)));
    return largest;
  }

  // A transposed tensor has three rows, and its element i is not stored at i.
  [[nodiscard]] TensorView view(bool transposed) {
    if (!transposed) return TensorView::contiguous(bytes.data(), dtype(), {count});
    TensorView view = TensorView::contiguous(bytes.data(), dtype(), {3, count / 3});
    view.strides = {1, 3};
    return view;
  }
  [[nodiscard]] optim::Moment moment(bool is_divisor) {
    const Buffer values{.data = bytes.data(), .count = count, .dtype = dtype()};
    if (format == nullptr) return {.values = values};
    return {.codec = is_divisor ? format->positive_codec : format->signed_codec,
            .values = values,
            .scales = buffer_of(scales, DType::float32)};
  }
  [[nodiscard]] optim::Scaling scaling() {
    if (format == nullptr) return {};
    return {.encoding = format->encoding, .scale = buffer_of(scales, DType::float32)};
  }

  void expect_same_bits(const ScaledValues& other) const {
    EXPECT_TRUE(same_floats(scales, other.scales));
    for (int i = 0; i < count; ++i) {
      ASSERT_TRUE(code(i) == other.code(i) ||
                  (!std::isfinite(at(i)) && !std::isfinite(other.at(i))))
          << "at " << i;
    }
  }
};

struct Formats {
  int count = 777;
  const SmallFloat* weight = &half;
  const SmallFloat* gradient = &e4m3;
  std::array<const SmallFloat*, 3> moments{&e4m3, &half, &e5m2};
  bool transposed = false;
};

struct ScaledTrainee {
  Draws draws{5};
  Formats formats;
  std::vector<bool> divisors;
  ScaledValues weight;
  ScaledValues gradient;
  std::vector<ScaledValues> moments;
  std::vector<float> amax;
  std::vector<std::int64_t> steps{6};

  ScaledTrainee(const optim::Options& options, const Formats& wanted)
      : formats(wanted),
        divisors(divisors_of(options)),
        weight(formats.weight, formats.count, 0, false, draws),
        gradient(formats.gradient, formats.count, 0, false, draws) {
    for (std::size_t m = 0; m < divisors.size(); ++m) {
      moments.emplace_back(formats.moments.at(m), formats.count, 256, divisors[m], draws);
    }
    measure_weight();
  }

  void measure_weight() {
    if (weight.format != nullptr) amax = {static_cast<float>(weight.largest_finite())};
  }

  [[nodiscard]] optim::Parameter parameter() {
    optim::Parameter result{.weight = weight.view(formats.transposed),
                            .gradient = gradient.view(formats.transposed),
                            .step_counter = buffer_of(steps, DType::int64),
                            .gradient_scaling = gradient.scaling(),
                            .weight_scale = buffer_of(weight.scales, DType::float32),
                            .weight_amax = buffer_of(amax, DType::float32)};
    for (ScaledValues& each : moments) {
      result.moments.at(result.moment_count) = each.moment(divisors[result.moment_count]);
      ++result.moment_count;
    }
    return result;
  }

  // Where the weight and the gradient store element i.
  [[nodiscard]] int place(int i) const {
    const int columns = formats.count / 3;
    return formats.transposed ? (i % columns * 3) + (i / columns) : i;
  }

  void expect_one_step_after(const ScaledTrainee& before, const optim::Options& options) const {
    EXPECT_EQ(steps[0], before.steps[0] + 1);
    gradient.expect_same_bits(before.gradient);
    std::vector<Element> exact(formats.count);
    for (int i = 0; i < formats.count; ++i) {
      exact[i] = {.weight = before.weight.at(place(i)), .gradient = gradient.at(place(i))};
      for (std::size_t m = 0; m < moments.size(); ++m)
        exact[i].moments.at(m) = before.moments[m].at(i);
    }
    reference_step(options, static_cast<double>(steps[0]), exact);
    expect_weights(exact, before, options);
    for (int m = 0; m < std::ssize(moments); ++m) expect_moment(exact, m);
  }

  void expect_same_bits(const ScaledTrainee& other) const {
    weight.expect_same_bits(other.weight);
    EXPECT_TRUE(same_floats(amax, other.amax));
    for (std::size_t m = 0; m < moments.size(); ++m) moments[m].expect_same_bits(other.moments[m]);
  }

 private:
  void expect_weights(const std::vector<Element>& exact, const ScaledTrainee& before,
                      const optim::Options& options) const {
    for (int i = 0; i < formats.count; ++i) {
      const double wanted = exact[i].weight;
      if (std::isnan(wanted)) continue;
      const double old = before.weight.at(place(i));
      // A tile is rounded under the old scale first, where that is the coarser one.
      const double first =
          before.amax.empty() || before.amax[0] == 0 ? 0 : before.weight.spacing(0, wanted);
      const double rounding = std::max(weight.spacing(0, wanted), first);
      const double slack = (1e-6 * (std::abs(old) + options.lr)) + (5e-5 * std::abs(wanted - old));
      ASSERT_NEAR(weight.at(place(i)), wanted, rounding + slack) << "at " << i;
    }
    if (weight.format == nullptr || formats.count == 0) return;
    EXPECT_EQ(amax[0], weight.largest_finite());
    EXPECT_EQ(weight.scales[0], half.scale_for(amax[0]));
  }

  // Each code is next to its exact value, under the least scale that covers the block.
  void expect_moment(const std::vector<Element>& exact, int m) const {
    const ScaledValues& moment = moments[m];
    std::vector<double> largest(moment.scales.size());
    for (int i = 0; i < formats.count; ++i) {
      // Codes cannot hold the moments of a NaN, so they start afresh.
      const double wanted = std::isnan(exact[i].gradient) ? 0 : exact[i].moments.at(m);
      const double slack = 1e-6 * (std::abs(wanted) + std::fmax(0, std::abs(exact[i].gradient)));
      ASSERT_NEAR(moment.at(i), wanted, moment.spacing(i, wanted) + slack)
          << "moment " << m << " at " << i;
      ASSERT_TRUE(!divisors[m] || (moment.at(i) > 0) == (wanted > 0))
          << "moment " << m << " at " << i;
      if (!largest.empty()) largest[i / 256] = std::max(largest[i / 256], std::abs(wanted));
    }
    for (std::size_t block = 0; block < largest.size(); ++block) {
      ASSERT_GE(moment.scales[block], moment.format->scale_for(largest[block] * (1 - 1e-6)));
      ASSERT_LE(moment.scales[block], moment.format->scale_for(largest[block] * (1 + 1e-6)));
    }
  }
};

}  // namespace pumice::test
