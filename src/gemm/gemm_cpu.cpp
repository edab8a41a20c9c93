// The product on the CPU. The output is cut into blocks, and each task takes a rectangle of them.
// A block's bits depend on neither the rectangles nor the threads.
//
// Threads share nothing that they pack. That packs some lines twice, but reading another core's
// cache costs more: up to a quarter of the time where the cores are on different dies.
#include "core/parallel.h"
#include "gemm/integer_panels.h"
#include "gemm/packed.h"

namespace pumice::PUMICE_TARGET {
namespace {

using gemm::Job;

// A rectangle of the output.
struct Block {
  std::int64_t first_row, rows;
  std::int64_t first_column, columns;
};

struct alignas(64) BlockSums {
  float sums[block_rows * block_columns];
  ExpectedErrors errors;
};

// Where a thread packs a block's operands again, as floats.
struct alignas(64) RetrySpace {
  float left[block_rows * run_length];
  float right[block_columns * run_length];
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

Destination destination_of(const Job& job, Block block) {
  const std::int64_t size = job.output_dtype == DType::float32 ? 4 : 2;
  const std::int64_t at = (block.first_row * job.output_stride) + block.first_column;
  return {static_cast<const char*>(job.output) + (at * size), job.output_stride * size, size};
}

void store_sums(const Job& job, Block block, const float* sums) {
  for (std::int64_t row = 0; row < block.rows; ++row) {
    narrow_to(job.output, job.output_dtype,
              ((block.first_row + row) * job.output_stride) + block.first_column,
              sums + (row * block_columns), block.columns);
  }
}

[[maybe_unused]] void retry_in_floats(const Job& job, Block block, float* sums, RetrySpace& space) {
  PackedLeft<FloatPanels> left(block_rows, run_length);
  PackedRight<FloatPanels> right(block_columns, run_length);
  left.words = space.left;
  right.words = space.right;
  start_sums(job, block, sums);
  for (std::int64_t done = 0; done < job.depth; done += run_length) {
    const std::int64_t depth = smaller(job.depth - done, run_length);
    left.pack(job.left, {block.first_row, block.rows, done, depth});
    right.pack(job.right, {block.first_column, block.columns, done, depth});
    add_block(sums, left, block.rows, right, 0, block.columns, depth, destination_of(job, block));
  }
}

// The reduction is taken in chunks, so that a block's packed rows stay in the L2 cache.
constexpr std::int64_t longest_chunk = 3 * run_length;

// One thread's memory, and the work on a rectangle of at most `rows` by `columns`.
template <class Panels>
class Worker {
 public:
  // Without memory it only counts bytes.
  Worker(const Job& job, std::int64_t rows, std::int64_t columns, char* memory)
      : job_(job),
        left_(smaller(rows, block_rows), smaller(job.depth, longest_chunk)),
        right_(columns, smaller(job.depth, longest_chunk)),
        memory_(memory) {
    left_.words = take<float>(left_.word_count());
    right_.words = take<float>(right_.word_count());
    const std::int64_t blocks = ceil_div(rows, block_rows) * ceil_div(columns, block_columns);
    sums_ = take<BlockSums>(has_chunks() ? blocks : 1);
    if constexpr (!Panels::is_exact) {
      left_.summaries = take<RunSummary>(left_.runs * left_.line_capacity);
      right_.summaries = take<RunSummary>(right_.runs * right_.line_capacity);
      retry_space_ = take<RetrySpace>(1);
    }
  }

  [[nodiscard]] std::int64_t bytes() const { return taken_; }

  void run(Block whole) const {
    // An empty sum is stored too.
    for (std::int64_t done = 0; done == 0 || done < job_.depth; done += longest_chunk) {
      const std::int64_t depth = smaller(job_.depth - done, longest_chunk);
      right_.pack(job_.right, {whole.first_column, whole.columns, done, depth});
      BlockSums* sums = sums_;
      for (std::int64_t row = 0; row < whole.rows; row += block_rows) {
        const std::int64_t rows = smaller(whole.rows - row, block_rows);
        left_.pack(job_.left, {whole.first_row + row, rows, done, depth});
        for (std::int64_t column = 0; column < whole.columns; column += block_columns) {
          const Block block{whole.first_row + row, rows, whole.first_column + column,
                            smaller(whole.columns - column, block_columns)};
          add_chunk(*sums, block, column, done, depth);
          if (has_chunks()) ++sums;
        }
      }
    }
  }

 private:
  [[nodiscard]] bool has_chunks() const { return job_.depth > longest_chunk; }

  template <class T>
  T* take(std::int64_t count) {
    T* part = memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + taken_);
    taken_ += round_up(count * std::int64_t{sizeof(T)}, 64);
    return part;
  }

  void add_chunk(BlockSums& state, Block block, std::int64_t packed_column, std::int64_t done,
                 std::int64_t depth) const {
    auto& [sums, errors] = state;
    const bool is_last = done + depth == job_.depth;
    if (done == 0) start_sums(job_, block, sums);
    add_block(sums, left_, block.rows, right_, packed_column, block.columns, depth,
              destination_of(job_, block));
    if constexpr (!Panels::is_exact) {
      if (done == 0) errors = {};
      for (std::int64_t run = 0; run * run_length < depth; ++run) {
        errors.add_run(left_.summaries_at(0, run), block.rows,
                       right_.summaries_at(packed_column, run), block.columns);
      }
      if (is_last && !errors.are_negligible(sums, block.rows, block.columns)) {
        retry_in_floats(job_, block, sums, *retry_space_);
      }
    }
    if (is_last) store_sums(job_, block, sums);
  }

  const Job& job_;
  PackedLeft<Panels> left_;
  PackedRight<Panels> right_;
  char* memory_;
  std::int64_t taken_ = 0;
  BlockSums* sums_;
  RetrySpace* retry_space_ = nullptr;
};

// The rectangles that finish soonest, within the memory that pumice/gemm.h promises.
template <class Panels>
class Division {
 public:
  explicit Division(const Job& job) : job_(job) {
    const std::int64_t all_rows = job.left.count;
    const std::int64_t all_columns = job.right.count;
    // Packing a line takes about as long as its products with this many others.
    constexpr std::int64_t packing = Panels::is_exact ? 16 : 36;
    const auto cost_of = [](std::int64_t rows, std::int64_t columns) {
      return (rows * columns) + (packing * (rows + columns));
    };
    const bool worth_threads = cost_of(all_rows, all_columns) > (1 << 19) / (job.depth + 1);
    const std::int64_t threads = worth_threads ? job.workers : 1;
    const std::int64_t budget = 10'000'000 / smaller(threads, 8);
    std::int64_t least = 0;
    for (std::int64_t down = 0; down < smaller(all_rows, 16 * block_rows); down += block_rows) {
      const std::int64_t rows = smaller(down + block_rows, all_rows);
      for (std::int64_t across = 0; across < smaller(all_columns, 16 * block_columns);
           across += block_columns) {
        const std::int64_t columns = smaller(across + block_columns, all_columns);
        const std::int64_t bytes = Worker<Panels>(job, rows, columns, nullptr).bytes();
        if (least > 0 && bytes > budget) break;
        const std::int64_t tasks = ceil_div(all_rows, rows) * ceil_div(all_columns, columns);
        const std::int64_t cost = ceil_div(tasks, threads) * cost_of(rows, columns);
        if (least > 0 && cost >= least) continue;
        least = cost;
        rows_ = rows;
        columns_ = columns;
        tasks_ = tasks;
        worker_bytes_ = bytes;
      }
    }
    workers_ = smaller(threads, tasks_);
  }

  // With room to reach a cache line's start.
  [[nodiscard]] std::int64_t bytes() const { return (workers_ * worker_bytes_) + 64; }

  void run(void* workspace) const {
    char* memory =
        static_cast<char*>(workspace) + (-reinterpret_cast<std::uintptr_t>(workspace) % 64);
    const std::int64_t across = ceil_div(job_.right.count, columns_);
    parallel_worker_tasks(tasks_, workers_, [&](std::int64_t task, std::int64_t worker) {
      const std::int64_t row = task / across * rows_;
      const std::int64_t column = task % across * columns_;
      Worker<Panels>(job_, rows_, columns_, memory + (worker * worker_bytes_))
          .run({row, smaller(job_.left.count - row, rows_), column,
                smaller(job_.right.count - column, columns_)});
    });
  }

 private:
  const Job& job_;
  std::int64_t rows_ = 0, columns_ = 0;
  std::int64_t tasks_ = 0, workers_ = 0, worker_bytes_ = 0;
};

// Integers pay for their slower packing from about 64 lines each way. float16 has too many bits for
// them, and AVX-512 without VNNI multiplies them no faster than floats.
template <class Visit>
PUMICE_INLINE auto with_division(const Job& job, const Visit& visit) {
#ifdef PUMICE_HAS_INTEGER_PANELS
  if (job.left.precision == DType::bfloat16 &&
      smaller(smaller(job.left.count, job.right.count), job.depth) >= 64) {
    if (job.has_vnni) return visit(Division<IntegerPanels<VnniProducts>>(job));
#ifdef PUMICE_TARGET_AVX2
    return visit(Division<IntegerPanels<WinogradProducts>>(job));
#endif
  }
#endif
  return visit(Division<FloatPanels>(job));
}

}  // namespace

std::int64_t product_bytes(const Job& job) {
  return with_division(job, [](const auto& each) { return each.bytes(); });
}

void run_product(const Job& job, void* workspace) {
  with_division(job, [=](const auto& each) { each.run(workspace); });
}

}  // namespace pumice::PUMICE_TARGET
