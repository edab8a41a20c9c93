#include "device_words.h"
#include "simt/async_copy.h"
#include "simt/tensor_core.h"

namespace pumice::PUMICE_TARGET {
namespace {

template <int bytes>
__device__ void copy_piece(std::uint8_t* to, const std::uint8_t* from) {
  const int at = lane_index() * bytes;
  copy_async<bytes>(to + at, from + at, lane_index() % (bytes + 1));
  commit_copies();
}

constexpr int copied_bytes = (4 + 8 + 16) * warp_size;

// Each group is read as soon as its wait allows.
__global__ void async_copies(const std::uint8_t* input, std::uint8_t* output) {
  auto* shared = shared_memory<std::uint8_t>();
  const auto write_out = [&](int begin, int end) {
    warp_barrier();
    for (int i = begin + lane_index(); i < end; i += warp_size) output[i] = shared[i];
  };
  constexpr int second = 4 * warp_size;
  constexpr int third = second + (8 * warp_size);
  copy_piece<4>(shared, input);
  copy_piece<8>(shared + second, input);
  copy_piece<16>(shared + third, input);
  wait_for_copies<2>();
  write_out(0, second);
  wait_for_copies<1>();
  write_out(second, third);
  wait_for_copies();
  write_out(third, copied_bytes);
}

template <Transpose transpose>
struct LoadedMatrices {
  Fragment<1> one;
  Fragment<2> two;
  Fragment<4> four;

  static __device__ LoadedMatrices from(const void* row) {
    return {.one = load_matrices<1, transpose>(row),
            .two = load_matrices<2, transpose>(row),
            .four = load_matrices<4, transpose>(row)};
  }
};

struct BothWays {
  LoadedMatrices<Transpose::no> plain;
  LoadedMatrices<Transpose::yes> transposed;
};

using Row = Pack<std::uint16_t, 8>;

__global__ void load_each_way(const Row* input, BothWays* output) {
  Row* rows = shared_memory<Row>();
  rows[lane_index()] = input[lane_index()];
  warp_barrier();
  const Row* row = rows + (warp_size - 1 - lane_index());
  output[lane_index()] = {.plain = LoadedMatrices<Transpose::no>::from(row),
                          .transposed = LoadedMatrices<Transpose::yes>::from(row)};
}

struct Operands {
  Fragment<4> a;
  Fragment<2> b;
  Accumulator sums;
};
static_assert(sizeof(Operands) == sizeof(test::MmaOperands));

template <DType dtype>
__global__ void mma(const Operands* input, Accumulator* output) {
  Operands own = input[lane_index()];
  multiply_accumulate<dtype>(own.sums, own.a, own.b);
  output[lane_index()] = own.sums;
}

// Four warps compute a 32 x 32 tile, 16 x 16 each, from two alternating stages of shared memory.
constexpr int tile = 32;
constexpr int gemm_threads = 4 * warp_size;

template <DType dtype>
struct Stage {
  using Element = std::conditional_t<dtype == DType::float32, std::uint32_t, std::uint16_t>;
  static constexpr int piece = 16 / sizeof(Element);

  Element a[tile][tile];
  Element b[tile][tile];

  // Starts copying the tile at (top, left) of a row-major matrix, with zeros beyond its edges.
  static __device__ void fetch(Element (&to)[tile][tile], const Element* matrix, int rows,
                               int columns, int top, int left) {
    for (int at = static_cast<int>(threadIdx.x) * piece; at < tile * tile;
         at += gemm_threads * piece) {
      const int row = top + (at / tile);
      const int column = left + (at % tile);
      const bool inside = row < rows && column < columns;
      copy_async<16>(&to[at / tile][at % tile], matrix + (inside ? (row * columns) + column : 0),
                     inside ? 16 : 0);
    }
  }

  [[nodiscard]] __device__ Fragment<2> load_b(int k, int left) const {
    const int lane = lane_index();
    if constexpr (dtype == DType::float32) {
      // ldmatrix cannot transpose 32-bit values.
      const int column = left + (lane / 4);
      return {{b[k + (lane % 4)][column], b[k + (lane % 4) + 4][column]}};
    } else {
      return load_matrices<2, Transpose::yes>(&b[k + (lane % 16)][left]);
    }
  }

  __device__ void multiply(Accumulator (&sums)[2], int top, int left) const {
    const int lane = lane_index();
    for (int k = 0; k < tile; k += 2 * piece) {
      const Fragment<4> rows = load_matrices<4>(&a[top + (lane % 16)][k + (lane / 16 * piece)]);
      multiply_accumulate<dtype>(sums[0], rows, load_b(k, left));
      multiply_accumulate<dtype>(sums[1], rows, load_b(k, left + 8));
    }
  }
};

template <DType dtype>
__global__ void __launch_bounds__(gemm_threads)
    gemm(const typename Stage<dtype>::Element* a, float* product) {
  using test::gemm_k, test::gemm_m, test::gemm_n;
  const auto* b = a + (std::int64_t{gemm_m} * gemm_k);
  auto* stages = shared_memory<Stage<dtype>>();
  const int top = static_cast<int>(blockIdx.y) * tile;
  const int left = static_cast<int>(blockIdx.x) * tile;
  const int warp_top = warp_index() / 2 * 16;
  const int warp_left = warp_index() % 2 * 16;
  const auto fetch = [&](int k) {
    if (k < gemm_k) {
      Stage<dtype>& stage = stages[k / tile % 2];
      Stage<dtype>::fetch(stage.a, a, gemm_m, gemm_k, top, k);
      Stage<dtype>::fetch(stage.b, b, gemm_k, gemm_n, k, left);
    }
    commit_copies();
  };

  Accumulator sums[2]{};
  fetch(0);
  for (int k = 0; k < gemm_k; k += tile) {
    fetch(k + tile);
    wait_for_copies<1>();
    block_barrier();
    stages[k / tile % 2].multiply(sums, warp_top, warp_left);
    block_barrier();
  }
  for (int i = 0; i < 8; ++i) {
    const int row = top + warp_top + accumulator_row(i % 4);
    const int column = left + warp_left + (i / 4 * 8) + accumulator_column(i % 4);
    if (row < gemm_m && column < gemm_n)
      product[(row * gemm_n) + column] = sums[i / 4].values[i % 4];
  }
}

template <DType dtype>
Words run_gemm(const Words& input) {
  const LaunchShape shape{.blocks = ceil_div(test::gemm_n, tile),
                          .threads = gemm_threads,
                          .shared_bytes = 2 * sizeof(Stage<dtype>),
                          .blocks_y = ceil_div(test::gemm_m, tile)};
  return run_probe(gemm<dtype>, shape, input, std::size_t{test::gemm_m} * test::gemm_n);
}

}  // namespace

Words probe_async_copies(const Words& words) {
  return run_probe(async_copies, {.shared_bytes = copied_bytes}, words, copied_bytes);
}

Words probe_load_matrices(const Words& words) {
  return run_probe(load_each_way, {.shared_bytes = warp_size * sizeof(Row)}, words, warp_size);
}

Words probe_mma(DType dtype, const Words& operands) {
  if (dtype == DType::float16) return run_probe(mma<DType::float16>, {}, operands, warp_size);
  if (dtype == DType::bfloat16) return run_probe(mma<DType::bfloat16>, {}, operands, warp_size);
  return run_probe(mma<DType::float32>, {}, operands, warp_size);
}

Words probe_gemm(DType dtype, const Words& matrices) {
  if (dtype == DType::float16) return run_gemm<DType::float16>(matrices);
  if (dtype == DType::bfloat16) return run_gemm<DType::bfloat16>(matrices);
  return run_gemm<DType::float32>(matrices);
}

}  // namespace pumice::PUMICE_TARGET
