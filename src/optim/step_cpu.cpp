// The optimizer engine on the CPU.
//
// A tile goes through short loops that meet in the L1 cache: decode, rule, encode. So memory is
// passed over once, while rules, codecs and dtypes combine freely and their instantiations add up
// instead of multiplying.
#include "core/parallel.h"
#include "optim/fused_adam_cpu.h"
#include "optim/tile_cpu.h"
#include "optim/update.h"

namespace pumice::PUMICE_TARGET {
namespace {

using optim::Codec;
using optim::max_moments;
using optim::MomentEntry;
using optim::tile_size;

template <class Format>
void decode_tile(const Format codec, const typename Format::Code* codes, float scale, float* out) {
#pragma GCC unroll 4
  for (int i = 0; i < tile_size; i += lanes) {
    if constexpr (requires { Format::load(codes, scale); }) {
      store(out + i, Format::load(codes + i, scale));
    } else {
      store(out + i, codec.template decode<Floats>(load_widened(codes + i), scale));
    }
  }
}

template <class Format>
void encode_tile(const Format codec, const float* values, float scale, TileNoise tile_noise,
                 typename Format::Code* out) {
  const float inverse = codec.inverse_of(scale);
  NoiseStream noise(tile_noise);
  for (int i = 0; i < tile_size; i += 4 * lanes) {
    Ints codes[4];
    PUMICE_UNROLL
    for (std::int64_t k = 0; k < 4; ++k) {
      codes[k] = codec.encode(load(values + i + (k * lanes)), inverse, noise.next());
    }
    if constexpr (sizeof *out == 1) {
      store_narrowed(out + i, codes);
    } else {
      PUMICE_UNROLL
      for (std::int64_t k = 0; k < 4; ++k) {
        store_high_halves(out + i + (k * lanes), as_unsigned(codes[k]) << 16);
      }
    }
  }
}

float largest_finite(const float* tile) {
  Ints largest{};
#pragma GCC unroll 4
  for (int i = 0; i < tile_size; i += lanes) {
    largest = max(largest, finite_magnitude_bits(load(tile + i)));
  }
  return from_bits(as_unsigned(reduce_max(largest)));
}

// The compiler vectorizes this with twice the lanes of `Floats`.
float largest_finite(const std::uint16_t* halves) {
  std::int16_t largest = 0;
  for (int i = 0; i < tile_size; ++i) {
    const auto bits = static_cast<std::int16_t>(halves[i] & 0x7FFF);
    const std::int16_t finite = bits < 0x7C00 ? bits : std::int16_t{0};
    largest = finite > largest ? finite : largest;
  }
  return Float16::decode(largest);
}

// One tile's operands as floats, and what the rule's loop measures.
struct Tile {
  float* weight;
  const float* gradient;
  const float* old_moments[max_moments];
  float* new_moments[max_moments];
  std::int32_t largest[max_moments];
  optim::TrustSums<Floats> sums;
};

template <class Rule, Pass pass>
void apply_rule(const optim::Options& options, const optim::Factors& factors, Tile& result) {
  constexpr int moment_count = Rule::moment_count;
  const ElementStep<Rule> step(options, factors);
  // A copy stays in registers, although stores of floats could alias the original.
  Tile tile = result;
  Ints largest[max_moments]{};
  for (int i = 0; i < tile_size; i += lanes) {
    Floats moments[max_moments]{};
    for (int m = 0; m < moment_count; ++m) moments[m] = load(tile.old_moments[m] + i);
    if constexpr (pass == Pass::update) {
      store(tile.weight + i, step.update(load(tile.weight + i), load(tile.gradient + i), moments));
    } else {
      step.probe(load(tile.weight + i), load(tile.gradient + i), moments, tile.sums);
    }
    for (int m = 0; m < moment_count; ++m) {
      store(tile.new_moments[m] + i, moments[m]);
      largest[m] = max(largest[m], magnitude_bits(moments[m]));
    }
  }
  for (int m = 0; m < moment_count; ++m) result.largest[m] = reduce_max(largest[m]);
  if constexpr (pass == Pass::probe) result.sums = tile.sums;
}

void reset_non_finite_elements(Tile& tile, int moment_count) {
  for (int m = 0; m < moment_count; ++m) tile.largest[m] = 0;
  for (int i = 0; i < tile_size; i += lanes) {
    Floats moments[max_moments]{};
    for (int m = 0; m < moment_count; ++m) moments[m] = load(tile.new_moments[m] + i);
    reset_if_not_finite(moments, moment_count);
    for (int m = 0; m < moment_count; ++m) {
      store(tile.new_moments[m] + i, moments[m]);
      tile.largest[m] = max(tile.largest[m], reduce_max(magnitude_bits(moments[m])));
    }
  }
}

template <Pass pass>
class ChunkStep {
 public:
  ChunkStep(const optim::StepJob& job, int index)
      : job_(job), entry_(job.list.entries[index]), factors_(job.factors[index]) {}

  void run(std::int64_t chunk) {
    if (factors_.skipped) return;
    const auto rule =
        with_rule(job_.options, []<class Rule>(Rule) { return &apply_rule<Rule, pass>; });
    ElementRange range = range_of(entry_, chunk);
    if constexpr (pass == Pass::update) {
      range.begin = try_fused_adam(job_.options, entry_, factors_, range.begin, range.end);
    }
    for_each_tile(range, [&](TileSpan span) {
      read(span);
      rule(job_.options, factors_, tile_);
      if (has_uncodable_moment()) reset_non_finite_elements(tile_, job_.moment_count);
      if constexpr (pass == Pass::update) {
        write(span);
      } else {
        record_wide_scales(span);
      }
    });
    if constexpr (pass == Pass::probe) {
      job_.chunk_sums[chunk] = {.weight = reduce_sum(tile_.sums.weight),
                                .divisor = reduce_sum(tile_.sums.divisor)};
    } else if (entry_.weight_scale != nullptr) {
      raise_to(ScaledWeight(job_, entry_, factors_).peak(), weight_peak_);
    }
  }

 private:
  TileAccess<float> floats_of(int m, TileSpan span) {
    return {entry_.moments[m].values, nullptr, span, moments_[m]};
  }
  template <class Format>
  TileAccess<typename Format::Code> codes_of(int m, TileSpan span) {
    return {entry_.moments[m].values, nullptr, span, reinterpret_cast<Format::Code*>(codes_)};
  }

  void read(TileSpan span) {
    tile_.weight =
        entry_.weight_scale == nullptr
            ? weight_.read(entry_.weight, job_.list.layouts, span)
            : weight_.read_scaled(entry_.weight, job_.list.layouts, span, factors_.weight_scale);
    tile_.gradient = gradient_.read(entry_.gradient, job_.list.layouts, span);
    for (int m = 0; m < job_.moment_count; ++m) {
      const MomentEntry& moment = entry_.moments[m];
      float* values = moments_[m];
      if (moment.codec == Codec::float32) {
        values = floats_of(m, span).read();
      } else {
        with_codec(moment, [&]<class Format>(Format codec) {
          decode_tile(codec, codes_of<Format>(m, span).read(),
                      old_scale<pass>(job_, moment, span.index()), values);
        });
        // Code 0, the padding, is not zero in every table.
        for (int i = span.count; i < tile_size; ++i) values[i] = 0;
      }
      tile_.old_moments[m] = values;
      tile_.new_moments[m] = pass == Pass::update ? values : moments_[m];
    }
  }

  [[nodiscard]] bool has_uncodable_moment() const {
    bool found = false;
    for (int m = 0; m < job_.moment_count; ++m) {
      found |= tile_.largest[m] >= infinity_bits && entry_.moments[m].codec != Codec::float32;
    }
    return found;
  }

  void record_wide_scales(TileSpan span) {
    for (int m = 0; m < job_.moment_count; ++m) {
      const MomentEntry& moment = entry_.moments[m];
      if (!moment.has_wide_scales()) continue;
      raise_to(spare_scale(job_, moment, span.index()), tile_.largest[m]);
    }
  }

  void write(TileSpan span) {
    if (entry_.weight_scale == nullptr) {
      write_weight(span);
    } else {
      write_scaled_weight(span);
    }
    for (int m = 0; m < job_.moment_count; ++m) {
      const MomentEntry& moment = entry_.moments[m];
      if (moment.codec == Codec::float32) {
        floats_of(m, span).write_back();
        continue;
      }
      with_codec(moment, [&]<class Format>(Format codec) {
        float& scale = moment.scales[span.index() >> moment.scale_shift];
        if (!moment.has_wide_scales()) {
          scale = codec.scale_for(from_bits(as_unsigned(tile_.largest[m])));
        }
        const auto codes = codes_of<Format>(m, span);
        encode_tile(codec, moments_[m], scale, noise_for(factors_, span.index()), codes.elements());
        codes.write_back();
      });
    }
  }

  void write_weight(TileSpan span) {
    with_format(entry_.weight.dtype, [&]<class Format>(Format) {
      const auto stored = weight_.access<Format>(entry_.weight, job_.list.layouts, span);
      if constexpr (sizeof(typename Format::Storage) < sizeof(float)) {
        NoiseStream noise(noise_for(factors_, span.index()));
#pragma GCC unroll 4
        for (int i = 0; i < tile_size; i += lanes) {
          Format::store_exact(stored.elements() + i,
                              Format::stochastic(load(weight_.floats + i), noise.next()));
        }
      }
      stored.write_back();
    });
  }

  void write_scaled_weight(TileSpan span) {
    const ScaledWeight scaled(job_, entry_, factors_);
    const float largest = largest_finite(weight_.floats);
    const float scale = scaled.tile_scale(span.index()) = scaled.scale_for(largest);

    const auto stored = weight_.access<Float16>(entry_.weight, job_.list.layouts, span);
    const float inverse = inverse_of_power(scale);
    NoiseStream noise(noise_for(factors_, span.index()));
#pragma GCC unroll 4
    for (int i = 0; i < tile_size; i += lanes) {
      Float16::store_exact(stored.elements() + i,
                           Float16::stochastic(load(weight_.floats + i) * inverse, noise.next()));
    }
    weight_peak_ = max(weight_peak_, magnitude_bits(largest_finite(stored.elements()) * scale));
    stored.write_back();
  }

  TileBuffer weight_;
  TileBuffer gradient_;
  alignas(64) float moments_[max_moments][tile_size];
  std::uint16_t codes_[tile_size];
  Tile tile_{};
  std::int32_t weight_peak_ = 0;
  const optim::StepJob& job_;
  const optim::ParameterEntry& entry_;
  const optim::Factors& factors_;
};

template <Pass pass>
void run_pass(const optim::StepJob& job) {
  parallel_tasks(job.list.chunk_count, [&](std::int64_t chunk) {
    ChunkStep<pass>(job, job.list.owner_of(chunk)).run(chunk);
  });
}

void finish_probe(const optim::StepJob& job, int index) {
  if (job.factors[index].skipped) return;
  const optim::ParameterEntry& entry = job.list.entries[index];
  optim::TrustSums<double> sums{};
  for (std::int64_t chunk = entry.first_chunk; chunk < job.list.end_chunk_of(index); ++chunk) {
    sums.weight += job.chunk_sums[chunk].weight;
    sums.divisor += job.chunk_sums[chunk].divisor;
  }
  take_probed_sums(job, index, sums);
  if (job.only_measures) return;
  for (const MomentEntry& moment : entry.moments) {
    if (!moment.has_wide_scales()) continue;
    for (std::int64_t i = 0; i < moment.scale_count; ++i) trade_wide_scale(job, moment, i);
  }
}

void settle_chunk(const optim::StepJob& job, const optim::ParameterEntry& entry,
                  const ScaledWeight& scaled, std::int64_t chunk) {
  const float final_scale = scaled.final_scale();
  TileBuffer buffer;
  for_each_tile(range_of(entry, chunk), [&](TileSpan span) {
    const float scale = scaled.tile_scale(span.index());
    if (scale == final_scale) return;
    const auto tile = buffer.access<Float16>(entry.weight, job.list.layouts, span);
    std::uint16_t* stored = tile.read();
    for (int i = 0; i < tile_size; i += lanes) {
      Float16::store(stored + i,
                     ScaledWeight::settled(Float16::load(stored + i), scale, final_scale));
    }
    tile.write_back();
  });
}

void settle_weight(const optim::StepJob& job, int index) {
  const optim::ParameterEntry& entry = job.list.entries[index];
  if (entry.weight_scale == nullptr || job.factors[index].skipped) return;
  const ScaledWeight scaled(job, entry, job.factors[index]);
  scaled.publish(entry);
  if (scaled.is_settled()) return;
  parallel_tasks(job.list.end_chunk_of(index) - entry.first_chunk, [&](std::int64_t chunk) {
    settle_chunk(job, entry, scaled, entry.first_chunk + chunk);
  });
}

}  // namespace

void optimizer_step(const optim::StepJob& job, Stream /*stream*/) {
  for (int index = 0; index < job.list.entry_count; ++index) begin_step(job, index);
  if (job.probes) {
    memset(job.spare_scales, 0, job.spare_count * sizeof(float));
    run_pass<Pass::probe>(job);
    for (int index = 0; index < job.list.entry_count; ++index) finish_probe(job, index);
  }
  if (job.only_measures) return;
  run_pass<Pass::update>(job);
  for (int index = 0; index < job.list.entry_count; ++index) settle_weight(job, index);
}

#ifdef PUMICE_TARGET_SCALAR
int moment_count(const optim::Options& options) {
  return with_rule(options, []<class Rule>(Rule) { return Rule::moment_count; });
}
#endif

}  // namespace pumice::PUMICE_TARGET
