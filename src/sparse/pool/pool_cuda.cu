// Reduces lists of rows on CUDA. A thread takes a few channels of one list, or of one piece of a
// long list, in the list's order: so there are no atomic sums, and the bits are the CPU's.
#include "core/scratch.h"
#include "formats/floating.h"
#include "sparse/pool/rules.h"
#include "sparse/threads_cuda.h"

namespace pumice::PUMICE_TARGET {
namespace {

constexpr int wide_pack = 4;
// Rows whose loads are in flight together.
constexpr int batch = 4;

// The pieces of long spans, which other threads reduce first. The host does not know the spans'
// lengths, so each reserves its room on the device. Room suffices unless spans overlap; a list that
// finds none, like every list of a table, is reduced piece by piece by its own threads.
struct SharedPieces {
  std::int64_t room;
  std::int64_t* reserved;
  std::int32_t* first_of_list;  // -1 for none
  std::int32_t* list_of_piece;  // -1 for none
  Pieces results;
};

template <int N>
struct Partial {
  Pack<float, N> values;
  Pack<std::int32_t, N> winners;
  std::int32_t count;
};

template <class T, int N>
PUMICE_DEVICE_INLINE Pack<T, N> pack_of(T value) {
  Pack<T, N> pack;
  PUMICE_UNROLL
  for (int i = 0; i < N; ++i) pack.values[i] = value;
  return pack;
}

template <int N>
PUMICE_DEVICE_INLINE Partial<N> nothing() {
  return {.values = pack_of<float, N>(0), .winners = pack_of<std::int32_t, N>(-1), .count = 0};
}

// `next` is one row, or a later piece.
template <int N>
PUMICE_DEVICE_INLINE void absorb(PoolRule rule, Partial<N>& total, const Partial<N>& next) {
  if (next.count == 0) return;
  PUMICE_UNROLL
  for (int i = 0; i < N; ++i) {
    float& value = total.values.values[i];
    std::int32_t& winner = total.winners.values[i];
    const float x = next.values.values[i];
    const std::int32_t row = next.winners.values[i];
    if (rule == PoolRule::max && total.count == 0) {
      value = x;
      winner = row;
    } else if (rule == PoolRule::max) {
      accumulate<PoolRule::max>(value, winner, x, row);
    } else if (rule == PoolRule::max_or_zero) {
      accumulate<PoolRule::max_or_zero>(value, winner, x, row);
    } else {
      accumulate<PoolRule::sum>(value, winner, x, row);
    }
  }
  total.count += next.count;
}

template <class Format, int N>
using Stored = Pack<typename Format::Storage, N>;

template <class Format, int N>
PUMICE_DEVICE_INLINE Stored<Format, N> read(const void* matrix, std::int64_t at) {
  return load_pack<N>(static_cast<const Format::Storage*>(matrix) + at);
}

// What `row`, whose source values are `stored`, contributes to `list`.
template <class Format, int N>
PUMICE_DEVICE_INLINE Partial<N> term(const PoolJob& job, std::int64_t list, std::int32_t row,
                                     std::int64_t channel, const Stored<Format, N>& stored) {
  Partial<N> one{.winners = pack_of<std::int32_t, N>(row), .count = 1};
  float* const x = one.values.values;
  PUMICE_UNROLL
  for (int i = 0; i < N; ++i) x[i] = Format::decode(stored.values[i]);
  const std::int64_t at = (row * job.channels) + channel;
  if (job.rule == PoolRule::mean_backward) {
    const float count = to_float(job.record[row]);
    PUMICE_UNROLL
    for (int i = 0; i < N; ++i) x[i] /= count;
  } else if (job.rule == PoolRule::max_backward) {
    const auto winners = load_pack<N>(job.record + at);
    PUMICE_UNROLL
    for (int i = 0; i < N; ++i) x[i] = winners.values[i] == list ? x[i] : 0;
  } else if (job.rule == PoolRule::max_or_zero_backward) {
    const auto input = read<Format, N>(job.forward_input, (list * job.channels) + channel);
    const auto output = read<Format, N>(job.forward_output, at);
    PUMICE_UNROLL
    for (int i = 0; i < N; ++i) {
      x[i] = Format::decode(input.values[i]) == Format::decode(output.values[i]) ? x[i] : 0;
    }
  }
  return one;
}

template <class Format, int N>
PUMICE_DEVICE_INLINE Partial<N> reduce_piece(const PoolJob& job, std::int64_t list,
                                             std::int64_t piece, std::int64_t channel) {
  const std::int32_t* const members = job.lists.first(list);
  const std::int64_t end = smaller(job.lists.length(list), (piece + 1) * piece_length);
  Partial<N> total = nothing<N>();
  PUMICE_NO_UNROLL
  for (std::int64_t slot = piece * piece_length; slot < end; slot += batch) {
    std::int32_t rows[batch];
    Stored<Format, N> stored[batch] = {};
    PUMICE_UNROLL
    for (int i = 0; i < batch; ++i) {
      rows[i] = slot + i < end ? members[(slot + i) * job.lists.slot_stride] : -1;
    }
    PUMICE_UNROLL
    for (int i = 0; i < batch; ++i) {
      if (!is_below(rows[i], job.rows)) continue;
      stored[i] = read<Format, N>(job.source, (rows[i] * job.channels) + channel);
    }
    PUMICE_UNROLL
    for (int i = 0; i < batch; ++i) {
      if (!is_below(rows[i], job.rows)) continue;
      absorb(job.rule, total, term<Format, N>(job, list, rows[i], channel, stored[i]));
    }
  }
  return total;
}

template <class Format, int N>
PUMICE_DEVICE_INLINE void write_result(const PoolJob& job, std::int64_t list, std::int64_t channel,
                                       const Partial<N>& total) {
  const bool is_mean = job.rule == PoolRule::mean;
  Stored<Format, N> stored;
  PUMICE_UNROLL
  for (int i = 0; i < N; ++i) {
    const float value = total.values.values[i];
    stored.values[i] =
        Format::encode(is_mean && total.count > 1 ? value / to_float(total.count) : value);
  }
  const std::int64_t at = (list * job.channels) + channel;
  store_pack(static_cast<Format::Storage*>(job.result) + at, stored);
  if (job.record == nullptr) return;
  if (job.rule == PoolRule::max) store_pack(job.record + at, total.winners);
  if (is_mean && channel == 0) job.record[list] = total.count;
}

// The teams' rows are the shared pieces if `of_pieces`, and otherwise the lists. Unless told that
// two blocks a multiprocessor will do, ptxas spills to fit one more.
template <class Format, int N>
__global__ void __launch_bounds__(block_threads, 2)
    reduce_lists(__grid_constant__ GridConstant<PoolJob> job, SharedPieces shared, RowTeams teams,
                 bool of_pieces) {
  if (teams.is_idle()) return;
  const std::int64_t list = of_pieces ? shared.list_of_piece[teams.row()] : teams.row();
  if (list < 0) return;
  const std::int64_t first = shared.room > 0 ? shared.first_of_list[list] : -1;
  const std::int64_t begin = of_pieces ? teams.row() - first : 0;
  const std::int64_t end = of_pieces ? begin + 1 : ceil_div(job.lists.length(list), piece_length);
  const Pieces& results = shared.results;
  teams.for_each_column([&](std::int64_t pack) {
    const std::int64_t channel = pack * N;
    Partial<N> total = nothing<N>();
    if (of_pieces || first < 0) {
      PUMICE_NO_UNROLL
      for (std::int64_t piece = begin; piece < end; ++piece) {
        absorb(job.rule, total, reduce_piece<Format, N>(job, list, piece, channel));
      }
    } else {
      for (std::int64_t piece = first; piece < first + end; ++piece) {
        const std::int64_t at = (piece * job.channels) + channel;
        absorb<N>(job.rule, total,
                  {.values = load_pack<N>(results.values + at),
                   .winners = load_pack<N>(results.winners + at),
                   .count = results.counts[piece]});
      }
    }
    if (!of_pieces) return write_result<Format>(job, list, channel, total);
    const std::int64_t at = (teams.row() * job.channels) + channel;
    store_pack(results.values + at, total.values);
    store_pack(results.winners + at, total.winners);
    if (channel == 0) results.counts[teams.row()] = total.count;
  });
}

__global__ void reserve_pieces(Lists lists, SharedPieces shared) {
  const std::int64_t list = thread_number();
  if (list >= lists.count) return;
  const std::int64_t pieces = ceil_div(lists.length(list), piece_length);
  const std::int64_t first = pieces > 1 ? atomic_add(shared.reserved, pieces) : -1;
  const bool fits = first >= 0 && first + pieces <= shared.room;
  shared.first_of_list[list] = fits ? static_cast<std::int32_t>(first) : -1;
  for (std::int64_t piece = 0; fits && piece < pieces; ++piece) {
    shared.list_of_piece[first + piece] = static_cast<std::int32_t>(list);
  }
}

SharedPieces share_long_spans(const PoolJob& job, Scratch& scratch, Stream stream) {
  if (job.lists.spans == nullptr || job.lists.slots <= piece_length) return {};
  const std::int64_t room = 2 * (job.lists.slots / piece_length);
  const SharedPieces shared{.room = room,
                            .reserved = scratch.take<std::int64_t>(1),
                            .first_of_list = scratch.take<std::int32_t>(job.lists.count),
                            .list_of_piece = scratch.take<std::int32_t>(room),
                            .results = {.values = scratch.take<float>(room * job.channels),
                                        .winners = scratch.take<std::int32_t>(room * job.channels),
                                        .counts = scratch.take<std::int32_t>(room)}};
  fill_zero_async(shared.reserved, sizeof *shared.reserved, stream);
  fill_bytes_async(shared.list_of_piece, 0xFF, room * size_of(DType::int32), stream);
  launch("reserve_pieces", reserve_pieces, one_thread_each(job.lists.count), stream, job.lists,
         shared);
  return shared;
}

bool allows_wide_packs(const PoolJob& job) {
  const std::uintptr_t addresses =
      bits_of(job.source, job.result, job.forward_input, job.forward_output);
  return job.channels % wide_pack == 0 &&
         addresses % (std::size_t{wide_pack} * size_of(job.dtype)) == 0 &&
         bits_of(job.record) % (wide_pack * sizeof *job.record) == 0;
}

}  // namespace

void pool_lists(const PoolJob& job, Scratch& scratch, Stream stream) {
  const bool wide = allows_wide_packs(job);
  const auto kernel = with_format(job.dtype, [&]<class Format>(Format) {
    return wide ? reduce_lists<Format, wide_pack> : reduce_lists<Format, 1>;
  });
  const std::int64_t packs = wide ? job.channels / wide_pack : job.channels;
  const SharedPieces shared = share_long_spans(job, scratch, stream);
  const RowTeams pieces(shared.room, packs);
  const RowTeams lists(job.lists.count, packs);
  launch("reduce_pieces", kernel, pieces.shape(), stream, job, shared, pieces, true);
  launch("reduce_lists", kernel, lists.shape(), stream, job, shared, lists, false);
}

}  // namespace pumice::PUMICE_TARGET
