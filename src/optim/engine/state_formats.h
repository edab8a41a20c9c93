// The table of the formats in which moments are stored, which Python and the C++ Optimizer both
// read. A format has a codec for signed moments and one for divisors; codecs.h has their
// arithmetic.
#pragma once

#include <cstdint>
#include <string_view>

#include "optim/engine/tensor_list.h"
#include "optim/rules/table.h"
#include "pumice/tensor.h"

namespace pumice::optim {

enum class Codec : std::uint8_t {
  float32,
  tapered_signed,
  tapered_unsigned,  // only decoded, for checkpoint format 1
  ratio8,            // a mean over the square root of its divisor
  root8,
  ratio4,
  root4,
  ranged16,
  root16,
  dynamic_signed,
  dynamic_unsigned,
  dynamic_positive,  // a divisor, in the upper half of the signed table
  e4m3_signed,
  e4m3_positive,  // these are for divisors too: the same code, but a positive value stays so
  e5m2_signed,
  e5m2_positive,
  float16_signed,
  float16_positive,
};

struct Coding {
  Codec codec;
  DType dtype;  // of the stored values
};

// Smaller tensors are biases and norm weights: sensitive, and too few to cost memory.
constexpr std::int64_t smallest_coded = 4096;

struct StateFormat {
  std::string_view name;
  Coding signed_moment;
  Coding divisor;
  int value_bits = 8;
  std::int64_t smallest_count = smallest_coded;  // a smaller tensor keeps float32 state
  std::int64_t block_size = tile_size;           // the elements that share a scale; 0 for no scales
  // Codes are indices into one of bitsandbytes' tables, and may have wider blocks.
  bool has_table = false;
  // A signed moment is stored over the square root of the rule's first divisor. Such ratios are
  // alike in a block whose gradients are not, and no rounding error can make one large.
  bool is_relative = false;

  [[nodiscard]] const Coding& coding(bool is_signed) const {
    return is_signed ? signed_moment : divisor;
  }
  // For a tensor of `count` elements. Values narrower than a byte are packed.
  [[nodiscard]] std::int64_t value_count(std::int64_t count) const {
    return value_bits < 8 ? ceil_div(count * value_bits, 8) : count;
  }
  [[nodiscard]] std::int64_t scale_count(std::int64_t count) const {
    return block_size == 0 ? 0 : ceil_div(count, block_size);
  }
};

constexpr StateFormat state_formats[] = {
    {.name = "relative8",
     .signed_moment = {Codec::ratio8, DType::int8},
     .divisor = {Codec::root8, DType::uint8},
     .is_relative = true},
    {.name = "relative4",
     .signed_moment = {Codec::ratio4, DType::uint8},
     .divisor = {Codec::root4, DType::uint8},
     .value_bits = 4,
     .is_relative = true},
    {.name = "floating16",
     .signed_moment = {Codec::ranged16, DType::int16},
     .divisor = {Codec::root16, DType::int16},
     .value_bits = 16},
    {.name = "tapered",
     .signed_moment = {Codec::tapered_signed, DType::int8},
     .divisor = {Codec::tapered_unsigned, DType::uint8}},
    {.name = "float32",
     .signed_moment = {Codec::float32, DType::float32},
     .divisor = {Codec::float32, DType::float32},
     .value_bits = 32,
     .smallest_count = 0,
     .block_size = 0},
    {.name = "dynamic",
     .signed_moment = {Codec::dynamic_signed, DType::uint8},
     .divisor = {Codec::dynamic_unsigned, DType::uint8},
     .has_table = true},
    {.name = "dynamic_one_table",
     .signed_moment = {Codec::dynamic_signed, DType::uint8},
     .divisor = {Codec::dynamic_positive, DType::uint8},
     .has_table = true},
    {.name = "e4m3",
     .signed_moment = {Codec::e4m3_signed, DType::uint8},
     .divisor = {Codec::e4m3_positive, DType::uint8}},
    {.name = "e5m2",
     .signed_moment = {Codec::e5m2_signed, DType::uint8},
     .divisor = {Codec::e5m2_positive, DType::uint8}},
    {.name = "float16",
     .signed_moment = {Codec::float16_signed, DType::float16},
     .divisor = {Codec::float16_positive, DType::float16},
     .value_bits = 16},
};

// What each value of the `state_bits` setting means: a format for each `Demand` of rules/table.h.
struct StateBits {
  int bits;
  std::string_view formats[demand_count];
};

constexpr StateBits state_bits_table[] = {
    {4, {"relative4", "relative8", "tapered", "floating16"}},
    {8, {"relative8", "floating16", "floating16", "floating16"}},
    {32, {"float32", "float32", "float32", "float32"}},
};

// Each of these throws an ArgumentError that names `op` if the table has no such row.

// The first format that uses the codec.
const StateFormat& format_of(std::string_view op, Codec codec);

// The format of the moment of that name, for a tensor of `count` elements.
const StateFormat& format_for(std::string_view op, const Options& options, std::string_view moment,
                              int state_bits, std::int64_t count);

}  // namespace pumice::optim
