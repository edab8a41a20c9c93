// Moves weights between the caller's strides and the panels that the register tile reads.
//
// A panel's lines run along the outputs, which in most layouts lie far apart. So four neighbouring
// lines move together, as the columns of a block whose rows are contiguous.
#include <type_traits>

#include "sparse/conv/operands.h"

namespace pumice::PUMICE_TARGET {
namespace {

constexpr std::int64_t block_lines = 4;

struct Steps {
  std::int64_t packed;
  std::int64_t strided;
};

// One vector of outputs in each of up to four lines.
struct Block {
  Steps first;
  Steps line_step;
  std::int64_t output_step;
  std::int64_t lines;
  std::int64_t outputs;

  [[nodiscard]] PUMICE_INLINE std::int64_t packed(std::int64_t line) const {
    return first.packed + (line * line_step.packed);
  }
  [[nodiscard]] PUMICE_INLINE std::int64_t strided(std::int64_t line, std::int64_t output) const {
    return first.strided + (line * line_step.strided) + (output * output_step);
  }
  [[nodiscard]] PUMICE_INLINE bool has_whole_lines() const {
    return outputs == lanes && output_step == 1;
  }
  [[nodiscard]] PUMICE_INLINE bool has_whole_rows() const {
    return outputs == lanes && lines == block_lines && line_step.strided == 1;
  }
};

struct Axis {
  std::int64_t length;
  Steps step;
};

// Visits one task's share of a weight: what belongs to some inputs of `group`. Blocks may overlap.
template <class Visit>
PUMICE_INLINE void for_each_block(const ConvShape shape, const StridedWeight weight,
                                  std::int64_t group, std::int64_t first_input,
                                  const Visit& visit) {
  for_each_panel(shape, group, group + 1, [&](const Panel& panel) {
    const std::int64_t width = panel.vectors * lanes;
    const Axis taps{shape.taps, {shape.tap_size(), weight.tap_stride}};
    const Axis inputs{smaller(conv_weight_block, shape.inputs - first_input),
                      {width, weight.input_stride}};
    const bool along_taps = weight.tap_stride == 1 && shape.taps > 1;
    const Axis outer = along_taps ? inputs : taps;
    const Axis inner = along_taps ? taps : inputs;
    const Steps origin{panel.first_weight + (first_input * width),
                       (group * weight.group_stride) + (panel.output * weight.output_stride) +
                           (first_input * weight.input_stride)};
    const std::int64_t lines = smaller(block_lines, inner.length);
    for (std::int64_t output = 0; output < width; output += lanes) {
      for (std::int64_t i = 0; i < outer.length; ++i) {
        for (std::int64_t next = 0; next < inner.length; next += block_lines) {
          const std::int64_t j = smaller(next, inner.length - lines);
          visit(Block{
              .first = {origin.packed + output + (i * outer.step.packed) + (j * inner.step.packed),
                        origin.strided + (output * weight.output_stride) +
                            (i * outer.step.strided) + (j * inner.step.strided)},
              .line_step = inner.step,
              .output_step = weight.output_stride,
              .lines = lines,
              .outputs = smaller(lanes, shape.outputs - panel.output - output)});
        }
      }
    }
  });
}

template <class Format>
PUMICE_INLINE void pack_block(const Block& block, const typename Format::Storage* stored,
                              float* packed) {
  if constexpr (std::is_same_v<Format, Float32>) {
    if (block.has_whole_rows()) {
      Floats lines[block_lines];
      load_columns(lines, stored + block.first.strided, block.output_step);
      PUMICE_UNROLL
      for (int line = 0; line < block_lines; ++line)
        store(packed + block.packed(line), lines[line]);
      return;
    }
  }
  for (std::int64_t line = 0; line < block.lines; ++line) {
    float* to = packed + block.packed(line);
    if (block.has_whole_lines()) {
      store(to, Format::load(stored + block.strided(line, 0)));
      continue;
    }
    store(to, Floats{});
    for (std::int64_t i = 0; i < block.outputs; ++i) {
      to[i] = Format::decode(stored[block.strided(line, i)]);
    }
  }
}

// A word's second value lies `apart` elements after its first.
PUMICE_INLINE void pack_words(const Block& block, const std::uint16_t* stored, std::int64_t apart,
                              float* packed) {
  for (std::int64_t line = 0; line < block.lines; ++line) {
    float* to = packed + block.packed(line);
    const std::uint16_t* from = stored + block.strided(line, 0);
    if (block.has_whole_lines()) {
      store(to, from_bits((load_high_halves(from) >> 16) | load_high_halves(from + apart)));
      continue;
    }
    store(to, Floats{});
    for (std::int64_t i = 0; i < block.outputs; ++i, from += block.output_step) {
      const std::uint32_t word = from[0] | (std::uint32_t{from[apart]} << 16);
      memcpy(to + i, &word, sizeof word);
    }
  }
}

template <class Format, class Line>
PUMICE_INLINE void unpack_block(const Block& block, const Line& line_at,
                                typename Format::Storage* stored) {
  if constexpr (std::is_same_v<Format, Float32>) {
    if (block.has_whole_rows()) {
      Floats lines[block_lines];
      PUMICE_UNROLL
      for (int line = 0; line < block_lines; ++line) lines[line] = line_at(block.packed(line));
      store_columns(stored + block.first.strided, block.output_step, lines);
      return;
    }
  }
  for (std::int64_t line = 0; line < block.lines; ++line) {
    const Floats values = line_at(block.packed(line));
    if (block.has_whole_lines()) {
      Format::store(stored + block.strided(line, 0), values);
      continue;
    }
    typename Format::Storage rounded[lanes];
    Format::store(rounded, values);
    for (std::int64_t i = 0; i < block.outputs; ++i) stored[block.strided(line, i)] = rounded[i];
  }
}

}  // namespace

[[gnu::flatten]] void pack_weight(const ConvShape& shape, const StridedWeight& weight,
                                  bool in_words, float* packed, std::int64_t group,
                                  std::int64_t first_input) {
  if (in_words) {
    StridedWeight words = weight;
    words.input_stride *= 2;
    for_each_block(shape, words, group, first_input, [=](const Block& block) {
      pack_words(block, static_cast<const std::uint16_t*>(weight.data), weight.input_stride,
                 packed);
    });
    return;
  }
  with_format(shape.dtype, [&]<class Format>(Format) {
    const auto* stored = static_cast<const Format::Storage*>(weight.data);
    for_each_block(shape, weight, group, first_input,
                   [=](const Block& block) { pack_block<Format>(block, stored, packed); });
  });
}

[[gnu::flatten]] void unpack_weight_gradient(const ConvShape& shape, const float* partials,
                                             std::int64_t copies, const StridedWeight& weight,
                                             std::int64_t group, std::int64_t first_input) {
  const auto sum_of_copies = [=, size = shape.taps * shape.tap_size()](std::int64_t at) {
    Floats sum{};
    for (std::int64_t copy = 0; copy < copies; ++copy) sum += load(partials + (copy * size) + at);
    return sum;
  };
  with_format(shape.dtype, [&]<class Format>(Format) {
    auto* stored = static_cast<Format::Storage*>(weight.data);
    for_each_block(shape, weight, group, first_input,
                   [=](const Block& block) { unpack_block<Format>(block, sum_of_copies, stored); });
  });
}

}  // namespace pumice::PUMICE_TARGET
