// The optimizer engine on the CPU.
//
// A tile goes through short loops that meet in the L1 cache: decode, rule, encode. So memory is
// passed over once, while rules, codecs and dtypes combine freely and their instantiations add up
// instead of multiplying.
#include "core/parallel.h"
#include "optim/engine/codec_tile_cpu.h"
#include "optim/engine/fused_adam_cpu.h"
#include "optim/engine/remainder_cpu.h"
#include "optim/engine/scaled_weight_cpu.h"
#include "optim/engine/tile_cpu.h"
#include "optim/engine/update.h"

namespace pumice::PUMICE_TARGET {
namespace {

using optim::max_moments;
using optim::MomentEntry;
using optim::tile_size;

constexpr int line_floats = 16;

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
    // No decoder has prefetched the operands that are used in place.
    if (i % line_floats == 0) {
      prefetch<line_floats>(tile.weight + i);
      prefetch<line_floats>(tile.gradient + i);
      for (int m = 0; m < moment_count; ++m) prefetch<line_floats>(tile.old_moments[m] + i);
    }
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

void means_from_ratios(float* means, const float* divisors) {
  for (int i = 0; i < tile_size; i += lanes) {
    store(means + i, mean_from_ratio(load(means + i), sqrt(load(divisors + i))));
  }
}

// Returns the bits of the largest magnitude.
std::int32_t ratios_from_means(float* means, const float* divisors) {
  Ints largest{};
  for (int i = 0; i < tile_size; i += lanes) {
    const Floats ratio = ratio_from_mean(load(means + i), sqrt(load(divisors + i)));
    store(means + i, ratio);
    largest = max(largest, magnitude_bits(ratio));
  }
  return reduce_max(largest);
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

  void read(TileSpan span) {
    tile_.weight =
        entry_.weight_scale == nullptr
            ? weight_.read(entry_.weight, job_.list.layouts, span)
            : weight_.read_scaled(entry_.weight, job_.list.layouts, span, factors_.weight_scale);
    if (entry_.weight_remainders != nullptr) {
      join_tile(entry_.weight.dtype, entry_.weight_remainders, span, tile_.weight);
    }
    tile_.gradient = gradient_.read(entry_.gradient, job_.list.layouts, span);
    for (int m = 0; m < job_.moment_count; ++m) {
      const MomentEntry& moment = entry_.moments[m];
      float* values = moments_[m];
      if (moment.is_coded()) {
        read_coded_tile(moment, span, old_scale<pass>(job_, moment, span.index()), values);
      } else {
        values = floats_of(m, span).read();
      }
      tile_.old_moments[m] = values;
      tile_.new_moments[m] = pass == Pass::update ? values : moments_[m];
    }
    if (entry_.moments[0].is_relative) means_from_ratios(moments_[0], moments_[job_.divisor]);
    if (pass == Pass::update && entry_.weight.dtype != DType::float32) {
      weight_noise_ = weight_noise(factors_, span.index(), tile_fingerprint(tile_.weight),
                                   tile_fingerprint(tile_.gradient));
    }
  }

  [[nodiscard]] bool has_uncodable_moment() const {
    bool found = false;
    for (int m = 0; m < job_.moment_count; ++m) {
      found |= tile_.largest[m] >= infinity_bits && entry_.moments[m].is_coded();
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
    if (entry_.weight_scale != nullptr) {
      write_scaled_weight(span);
    } else if (entry_.weight_remainders != nullptr) {
      write_split_weight(span);
    } else {
      write_weight(span);
    }
    if (entry_.moments[0].is_relative) {
      tile_.largest[0] = ratios_from_means(moments_[0], moments_[job_.divisor]);
    }
    for (int m = 0; m < job_.moment_count; ++m) {
      const MomentEntry& moment = entry_.moments[m];
      if (moment.is_coded()) {
        write_coded_tile(moment, span, moments_[m], tile_.largest[m],
                         rounding_for(job_, factors_, m, span.index()));
      } else {
        floats_of(m, span).write_back();
      }
    }
  }

  void write_weight(TileSpan span) {
    with_format(entry_.weight.dtype, [&]<class Format>(Format) {
      const auto stored = weight_.access<Format>(entry_.weight, job_.list.layouts, span);
      if constexpr (sizeof(typename Format::Storage) < sizeof(float)) {
        NoiseStream noise(weight_noise_);
#pragma GCC unroll 4
        for (int i = 0; i < tile_size; i += lanes) {
          Format::store_exact(stored.elements() + i,
                              Format::stochastic(load(weight_.floats + i), noise.next()));
        }
      }
      stored.write_back();
    });
  }

  void write_split_weight(TileSpan span) {
    const auto narrow = weight_.access<BFloat16>(entry_.weight, job_.list.layouts, span);
    split_tile(entry_.weight.dtype, weight_.floats, NoiseStream(weight_noise_), narrow.elements(),
               entry_.weight_remainders, span);
    narrow.write_back();
  }

  void write_scaled_weight(TileSpan span) {
    const auto stored = weight_.access<Float16>(entry_.weight, job_.list.layouts, span);
    const float peak = encode_weight_tile(ScaledWeight(job_, entry_, factors_), span,
                                          weight_.floats, weight_noise_, stored.elements());
    weight_peak_ = max(weight_peak_, magnitude_bits(peak));
    stored.write_back();
  }

  TileBuffer weight_;
  TileBuffer gradient_;
  alignas(64) float moments_[max_moments][tile_size];
  Tile tile_{};
  TileNoise weight_noise_{0, 0};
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
