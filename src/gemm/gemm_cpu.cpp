// The product on the CPU. The output is covered by groups of blocks, and the reduction by chunks.
// For each, all threads pack the two operands' pieces, and then each takes whole blocks. A block's
// bits depend on neither the groups nor the threads.
#include "core/parallel.h"
#include "gemm/integer_panels.h"
#include "gemm/packed.h"

namespace pumice::PUMICE_TARGET {
namespace {

using gemm::Job;

struct alignas(64) BlockSums {
  float sums[block_rows * block_columns];
  ExpectedErrors errors;
};

// Where one thread packs a block's operands again, as floats.
struct alignas(64) RetrySpace {
  static constexpr std::int64_t depth = FloatPanels::runs_a_step * run_length;
  float left[block_rows * depth];
  float right[block_columns * depth];
};

void start_sums(const Job& job, Block block, float* sums) {
  alignas(64) float bias[block_columns]{};
  alignas(64) float earlier[block_columns]{};
  if (job.bias != nullptr) {
    widen(bias, element_at(job.bias, job.bias_dtype, block.first_column), job.bias_dtype,
          block.columns);
    round_in_place(bias, job.left.precision, block_columns);
  }
  const std::int64_t rows = round_up(block.rows, product_tile_height);
  for (std::int64_t row = 0; row < rows; ++row, sums += block_columns) {
    if (job.accumulate && row < block.rows) {
      const std::int64_t at = ((block.first_row + row) * job.output_stride) + block.first_column;
      widen(earlier, element_at(job.output, job.output_dtype, at), job.output_dtype, block.columns);
    }
    for (std::int64_t j = 0; j < block_columns; j += lanes) {
      store(sums + j, load(bias + j) + load(earlier + j));
    }
  }
}

void store_sums(const Job& job, Block block, const float* sums) {
  for (std::int64_t row = 0; row < block.rows; ++row) {
    narrow_to(job.output, job.output_dtype,
              ((block.first_row + row) * job.output_stride) + block.first_column,
              sums + (row * block_columns), block.columns);
  }
}

template <class Pack>
PUMICE_INLINE void pack_alone(const Pack& packed, const gemm::Lines& from, Piece piece) {
  for (std::int64_t strip = 0; strip < Pack::strip_count(from, piece); ++strip) {
    packed.pack_strip(from, piece, strip);
  }
}

[[maybe_unused]] void retry_in_floats(const Job& job, Block block, float* sums, RetrySpace& space) {
  PackedLeft<FloatPanels> left(block_rows, RetrySpace::depth);
  PackedRight<FloatPanels> right(block_columns, RetrySpace::depth);
  left.words = space.left;
  right.words = space.right;
  start_sums(job, block, sums);
  for (std::int64_t done = 0; done < job.depth; done += RetrySpace::depth) {
    const std::int64_t depth = smaller(job.depth - done, RetrySpace::depth);
    pack_alone(left, job.left, {block.first_row, block.rows, done, depth});
    pack_alone(right, job.right, {block.first_column, block.columns, done, depth});
    add_block(sums, left, right, {0, block.rows, 0, block.columns}, depth);
  }
}

// The least multiple of `unit` that covers `count` in as few parts as `most` does.
PUMICE_INLINE std::int64_t even_share(std::int64_t count, std::int64_t most, std::int64_t unit) {
  return count <= most ? count : round_up(ceil_div(count, ceil_div(count, most)), unit);
}

template <class Panels>
class Multiplication {
 public:
  // Without a workspace it only counts bytes.
  Multiplication(const Job& job, void* workspace)
      : job_(job),
        chunk_(smaller(job.depth, longest_chunk)),
        group_rows_(even_share(job.left.count, 8 * block_rows * spread(job), block_rows)),
        group_columns_(
            even_share(job.right.count, 11 * block_columns * spread(job), block_columns)),
        left_(group_rows_, chunk_),
        right_(group_columns_, chunk_),
        start_(static_cast<char*>(workspace)),
        taken_(-reinterpret_cast<std::uintptr_t>(workspace) % 64) {
    const std::int64_t blocks =
        ceil_div(group_rows_, block_rows) * ceil_div(group_columns_, block_columns);
    // Under about 2^18 multiplications, waking a thread costs more than it saves.
    const bool small = group_rows_ * group_columns_ * chunk_ < (1 << 18) &&
                       (group_rows_ + group_columns_) * chunk_ < (1 << 15);
    workers_ = small ? 1 : job.workers;
    left_.words = take<float>(left_.word_count());
    right_.words = take<float>(right_.word_count());
    sums_ = take<BlockSums>(has_chunks() ? blocks : smaller(blocks, workers_));
    if constexpr (!Panels::is_exact) {
      left_.summaries = take<RunSummary>(left_.runs * left_.line_capacity);
      right_.summaries = take<RunSummary>(right_.runs * right_.line_capacity);
      retry_spaces_ = take<RetrySpace>(smaller(blocks, workers_));
    }
  }

  // With room to reach a cache line's start.
  [[nodiscard]] std::int64_t bytes() const { return static_cast<std::int64_t>(taken_) + 64; }

  void run() const {
    for (std::int64_t row = 0; row < job_.left.count; row += group_rows_) {
      for (std::int64_t column = 0; column < job_.right.count; column += group_columns_) {
        std::int64_t done = 0;
        do {  // NOLINT(cppcoreguidelines-avoid-do-while): an empty sum is stored too
          const std::int64_t depth = smaller(job_.depth - done, chunk_);
          const Piece left{row, smaller(job_.left.count - row, group_rows_), done, depth};
          const Piece right{column, smaller(job_.right.count - column, group_columns_), done,
                            depth};
          pack(left, right, /*has_left=*/column > 0 && !has_chunks());
          multiply(left, right);
          done += chunk_;
        } while (done < job_.depth);
      }
    }
  }

 private:
  // About 3 MB of each operand.
  static constexpr std::int64_t longest_chunk = (Panels::is_exact ? 6 : 10) * run_length;

  // Larger groups have enough blocks for many threads.
  static std::int64_t spread(const Job& job) {
    std::int64_t factor = 1;
    while (8 * factor * factor < job.workers) ++factor;
    return factor;
  }

  [[nodiscard]] bool has_chunks() const { return chunk_ < job_.depth; }

  template <class T>
  T* take(std::int64_t count) {
    T* part = start_ == nullptr ? nullptr : reinterpret_cast<T*>(start_ + taken_);
    taken_ += round_up(count * std::int64_t{sizeof(T)}, 64);
    return part;
  }

  void pack(Piece left, Piece right, bool has_left) const {
    const std::int64_t left_strips = has_left ? 0 : left_.strip_count(job_.left, left);
    const std::int64_t strips = left_strips + right_.strip_count(job_.right, right);
    parallel_worker_tasks(strips, workers_, [&](std::int64_t strip, std::int64_t /*worker*/) {
      if (strip < left_strips) {
        left_.pack_strip(job_.left, left, strip);
      } else {
        right_.pack_strip(job_.right, right, strip - left_strips);
      }
    });
  }

  void multiply(Piece left, Piece right) const {
    const std::int64_t across = ceil_div(right.lines, block_columns);
    const std::int64_t blocks = ceil_div(left.lines, block_rows) * across;
    parallel_worker_tasks(blocks, workers_, [&](std::int64_t index, std::int64_t worker) {
      const std::int64_t row = index / across * block_rows;
      const std::int64_t column = index % across * block_columns;
      const Block packed{row, smaller(left.lines - row, block_rows), column,
                         smaller(right.lines - column, block_columns)};
      const Block block{left.first_line + row, packed.rows, right.first_line + column,
                        packed.columns};
      auto& [sums, errors] = sums_[has_chunks() ? index : worker];
      const bool is_last = left.first_depth + left.depth == job_.depth;
      if (left.first_depth == 0) start_sums(job_, block, sums);
      add_block(sums, left_, right_, packed, left.depth);
      if constexpr (!Panels::is_exact) {
        if (left.first_depth == 0) errors = {};
        for (std::int64_t run = 0; run * run_length < left.depth; ++run) {
          errors.add_run(left_.summaries_at(row, run), block.rows, right_.summaries_at(column, run),
                         block.columns);
        }
        if (is_last && !errors.are_negligible(sums, block.rows, block.columns)) {
          retry_in_floats(job_, block, sums, retry_spaces_[worker]);
        }
      }
      if (is_last) store_sums(job_, block, sums);
    });
  }

  const Job& job_;
  std::int64_t chunk_, group_rows_, group_columns_;
  PackedLeft<Panels> left_;
  PackedRight<Panels> right_;
  char* start_;
  std::uintptr_t taken_;
  std::int64_t workers_;
  BlockSums* sums_;
  RetrySpace* retry_spaces_ = nullptr;
};

// Integers pay for their slower packing from about 64 lines each way. float16 has too many bits for
// them, and AVX-512 without VNNI multiplies them no faster than floats.
template <class Visit>
PUMICE_INLINE auto with_multiplication(const Job& job, void* workspace, const Visit& visit) {
#ifdef PUMICE_HAS_INTEGER_PANELS
  if (job.left.precision == DType::bfloat16 &&
      smaller(smaller(job.left.count, job.right.count), job.depth) >= 64) {
    if (job.has_vnni) return visit(Multiplication<IntegerPanels<VnniProducts>>(job, workspace));
#ifdef PUMICE_TARGET_AVX2
    return visit(Multiplication<IntegerPanels<WinogradProducts>>(job, workspace));
#endif
  }
#endif
  return visit(Multiplication<FloatPanels>(job, workspace));
}

}  // namespace

std::int64_t product_bytes(const Job& job) {
  return with_multiplication(job, nullptr, [](const auto& each) { return each.bytes(); });
}

void run_product(const Job& job, void* workspace) {
  with_multiplication(job, workspace, [](const auto& each) { each.run(); });
}

}  // namespace pumice::PUMICE_TARGET
