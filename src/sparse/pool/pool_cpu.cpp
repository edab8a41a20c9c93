// Reduces lists of rows. Each element of the result is accumulated in float32, in the order of its
// list, and written once; so no two threads share an element, and every back end gives the same
// bits.
#include <type_traits>

#include "formats/floating.h"
#include "sparse/pool/rules.h"

namespace pumice::PUMICE_TARGET {
namespace {

template <class F>
constexpr int width_of = std::is_same_v<F, float> ? 1 : lanes;

// The members of one list, or of one piece of it, that are rows.
struct Rows {
  std::int64_t list;
  int count;
  std::int32_t rows[piece_length];
};

PUMICE_INLINE void collect(Rows& found, const PoolJob& job, std::int64_t list, std::int64_t from) {
  const std::int32_t* const members = job.lists.first(list);
  const std::int64_t end = smaller(job.lists.length(list), from + piece_length);
  const auto limit = static_cast<std::uint32_t>(job.rows);
  int count = 0;
  // No branch, since the gaps in a table are unpredictable.
  for (std::int64_t slot = from; slot < end; ++slot) {
    const std::int32_t row = members[slot * job.lists.slot_stride];
    found.rows[count] = row;
    count += as_unsigned(row) < limit ? 1 : 0;
  }
  found.list = list;
  found.count = count;
}

template <class Format, class F>
PUMICE_INLINE F read(const void* matrix, std::int64_t at) {
  const auto* const from = static_cast<const Format::Storage*>(matrix) + at;
  if constexpr (width_of<F> == 1) {
    return Format::decode(*from);
  } else {
    return Format::load(from);
  }
}

template <class Format, class F>
PUMICE_INLINE void write(void* matrix, std::int64_t at, F value) {
  auto* const to = static_cast<Format::Storage*>(matrix) + at;
  if constexpr (width_of<F> == 1) {
    *to = Format::encode(value);
  } else {
    Format::store(to, value);
  }
}

// What `row` contributes to `list`.
template <class Format, PoolRule rule, class F>
PUMICE_INLINE F term(const PoolJob& job, std::int64_t list, std::int32_t row,
                     std::int64_t channel) {
  const std::int64_t at = (row * job.channels) + channel;
  const F x = read<Format, F>(job.source, at);
  if constexpr (rule == PoolRule::mean_backward) {
    return x / to_float(job.record[row]);
  } else if constexpr (rule == PoolRule::max_backward) {
    Int<F> winner;
    memcpy(&winner, job.record + at, sizeof winner);
    return select(winner == static_cast<std::int32_t>(list), x, F{});
  } else if constexpr (rule == PoolRule::max_or_zero_backward) {
    const F input = read<Format, F>(job.forward_input, (list * job.channels) + channel);
    return select(input == read<Format, F>(job.forward_output, at), x, F{});
  } else {
    return x;
  }
}

// Where one row of results goes. A piece's are float32, and not yet divided.
struct Destination {
  void* values;
  std::int32_t* winners;
  bool is_piece;
};

template <class Format, PoolRule rule, class F, int vectors>
PUMICE_INLINE void reduce_channels(const PoolJob& job, const Rows& found, std::int64_t channel,
                                   const Destination& to) {
  constexpr std::int64_t width = width_of<F>;
  const bool from_lowest = rule == PoolRule::max && found.count > 0;
  F values[vectors];
  Int<F> winners[vectors];
  for (int v = 0; v < vectors; ++v) {
    values[v] = broadcast<F>(from_lowest ? -__builtin_inff() : 0.0F);
    winners[v] = broadcast<Int<F>>(from_lowest ? found.rows[0] : -1);
  }
  for (int i = 0; i < found.count; ++i) {
    const std::int32_t row = found.rows[i];
    PUMICE_UNROLL
    for (int v = 0; v < vectors; ++v) {
      const F x = term<Format, rule, F>(job, found.list, row, channel + (v * width));
      accumulate<rule>(values[v], winners[v], x, row);
    }
  }
  PUMICE_UNROLL
  for (int v = 0; v < vectors; ++v) {
    const std::int64_t at = channel + (v * width);
    if (to.is_piece) {
      write<Float32>(to.values, at, values[v]);
    } else if (rule == PoolRule::sum && job.rule == PoolRule::mean && found.count > 1) {
      write<Format>(to.values, at, values[v] / to_float(found.count));
    } else {
      write<Format>(to.values, at, values[v]);
    }
    if (rule == PoolRule::max && to.winners) memcpy(to.winners + at, &winners[v], sizeof(F));
  }
}

// Needs at least one F of channels. The last F may overlap the one before it.
template <class Format, PoolRule rule, class F>
PUMICE_INLINE void reduce_with(const PoolJob& job, const Rows& found, const Destination& to) {
  constexpr std::int64_t width = width_of<F>;
  std::int64_t channel = 0;
  for (; channel + (4 * width) <= job.channels; channel += 4 * width) {
    reduce_channels<Format, rule, F, 4>(job, found, channel, to);
  }
  for (; channel < job.channels; channel += width) {
    reduce_channels<Format, rule, F, 1>(job, found, smaller(channel, job.channels - width), to);
  }
}

template <class Format, PoolRule rule>
void reduce(const PoolJob& job, const Rows& found, const Destination& to) {
  if (job.channels >= lanes) {
    reduce_with<Format, rule, Floats>(job, found, to);
  } else if constexpr (lanes > 1) {
    reduce_with<Format, rule, float>(job, found, to);
  }
}

using Reduce = void(const PoolJob&, const Rows&, const Destination&);

Reduce* reduction_for(const PoolJob& job) {
  return with_format(job.dtype, [&]<class Format>(Format) -> Reduce* {
    switch (job.rule) {
      case PoolRule::max:
        return reduce<Format, PoolRule::max>;
      case PoolRule::max_or_zero:
        return reduce<Format, PoolRule::max_or_zero>;
      case PoolRule::mean_backward:
        return reduce<Format, PoolRule::mean_backward>;
      case PoolRule::max_backward:
        return reduce<Format, PoolRule::max_backward>;
      case PoolRule::max_or_zero_backward:
        return reduce<Format, PoolRule::max_or_zero_backward>;
      default:
        return reduce<Format, PoolRule::sum>;
    }
  });
}

}  // namespace

void pool_short_lists(const PoolJob& job, std::int64_t begin, std::int64_t end) {
  Reduce* const run = reduction_for(job);
  const std::int64_t row_bytes = job.channels * (job.dtype == DType::float32 ? 4 : 2);
  const bool wants_winners = job.record != nullptr && job.rule == PoolRule::max;
  const bool wants_counts = job.record != nullptr && job.rule == PoolRule::mean;
  Rows found;
  for (std::int64_t list = begin; list < end; ++list) {
    if (job.lists.length(list) > piece_length) continue;
    collect(found, job, list, 0);
    run(job, found,
        {.values = static_cast<char*>(job.result) + (list * row_bytes),
         .winners = wants_winners ? job.record + (list * job.channels) : nullptr});
    if (wants_counts) job.record[list] = found.count;
  }
}

void pool_piece(const PoolJob& job, std::int64_t list, std::int64_t piece, const Pieces& pieces) {
  Rows found;
  collect(found, job, list, piece * piece_length);
  const std::int64_t at = piece * job.channels;
  reduction_for(job)(
      job, found, {.values = pieces.values + at, .winners = pieces.winners + at, .is_piece = true});
  pieces.counts[piece] = found.count;
}

void merge_pieces(const PoolJob& job, std::int64_t list, const Pieces& pieces) {
  const std::int64_t channels = job.channels;
  float* const values = pieces.values;
  std::int32_t count = pieces.counts[0];
  for (std::int64_t piece = 1; piece * piece_length < job.lists.length(list); ++piece) {
    if (pieces.counts[piece] == 0) continue;
    for (std::int64_t c = 0, at = piece * channels; c < channels; ++c, ++at) {
      if (job.rule == PoolRule::max_or_zero) {
        values[c] = max(values[at], values[c]);
      } else if (job.rule != PoolRule::max) {
        values[c] += values[at];
      } else if (count > 0) {
        accumulate<PoolRule::max>(values[c], pieces.winners[c], values[at], pieces.winners[at]);
      } else {
        values[c] = values[at];
        pieces.winners[c] = pieces.winners[at];
      }
    }
    count += pieces.counts[piece];
  }
  const float divisor = job.rule == PoolRule::mean ? to_float(max(count, 1)) : 1.0F;
  with_format(job.dtype, [&]<class Format>(Format) {
    for (std::int64_t c = 0; c < channels; ++c) {
      write<Format>(job.result, (list * channels) + c, values[c] / divisor);
    }
  });
  if (job.record && job.rule == PoolRule::mean) job.record[list] = count;
  if (job.record && job.rule == PoolRule::max) {
    memcpy(job.record + (list * channels), pieces.winners, channels * sizeof(std::int32_t));
  }
}

}  // namespace pumice::PUMICE_TARGET
