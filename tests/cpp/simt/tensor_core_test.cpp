// The expected layouts are the PTX manual's formulas by element, where the wrappers go by word.
#include <array>

#include "orders.h"

#define PUMICE_TARGET simt
#include "formats/floating.h"

namespace pumice::test {
namespace {

using TensorCore = InEachOrder;
PUMICE_RUN_IN_EACH_ORDER(TensorCore);

constexpr std::array dtypes{DType::float16, DType::bfloat16, DType::float32};

float element(DType dtype, const std::uint32_t* words, int i) {
  if (dtype == DType::float32) return simt::from_bits(words[i] >> 13 << 13);
  const auto half = static_cast<std::uint16_t>(words[i / 2] >> (16 * (i % 2)));
  return dtype == DType::float16 ? simt::Float16::decode(half) : simt::BFloat16::decode(half);
}

struct Matrices {
  float a[16][16];
  float b[16][8];
};

void unpack_m16n8k16(DType dtype, const MmaOperands& lane, int group, int member, Matrices& to) {
  for (int i = 0; i < 8; ++i) {
    const int row = i < 2 || (i >= 4 && i < 6) ? group : group + 8;
    to.a[row][(member * 2) + (i & 1) + (i < 4 ? 0 : 8)] = element(dtype, lane.a, i);
  }
  for (int i = 0; i < 4; ++i) {
    to.b[(member * 2) + (i & 1) + (i < 2 ? 0 : 8)][group] = element(dtype, lane.b, i);
  }
}

void unpack_m16n8k8(DType dtype, const MmaOperands& lane, int group, int member, Matrices& to) {
  to.a[group][member] = element(dtype, lane.a, 0);
  to.a[group + 8][member] = element(dtype, lane.a, 1);
  to.a[group][member + 4] = element(dtype, lane.a, 2);
  to.a[group + 8][member + 4] = element(dtype, lane.a, 3);
  to.b[member][group] = element(dtype, lane.b, 0);
  to.b[member + 4][group] = element(dtype, lane.b, 1);
}

TEST_P(TensorCore, MmaFollowsTheManualsFragments) {
  for (const DType dtype : dtypes) {
    const auto lanes = view_as<MmaOperands>(mma_operands(dtype));
    const auto unpack = dtype == DType::float32 ? unpack_m16n8k8 : unpack_m16n8k16;
    Matrices whole{};
    for (int lane = 0; lane < 32; ++lane) unpack(dtype, lanes[lane], lane >> 2, lane % 4, whole);
    std::vector<float> expected;
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        const int row = (lane >> 2) + (i < 2 ? 0 : 8);
        const int column = (lane % 4 * 2) + (i & 1);
        float sum = lanes[lane].sums[i];
        for (int k = 0; k < 16; ++k) sum += whole.a[row][k] * whole.b[k][column];
        expected.push_back(sum);
      }
    }
    EXPECT_EQ(view_as<float>(simt::probe_mma(dtype, mma_operands(dtype))), expected)
        << to_string(dtype);
  }
}

TEST_P(TensorCore, LdmatrixGivesFourLanesARowOrAColumn) {
  const Words words = random_words(128);
  const auto rows = view_as<std::array<std::uint16_t, 8>>(words);
  std::vector<std::uint16_t> expected;
  for (int lane = 0; lane < 32; ++lane) {
    for (const bool transposed : {false, true}) {
      for (const int matrix : {0, 0, 1, 0, 1, 2, 3}) {
        for (const int along : {lane % 4 * 2, (lane % 4 * 2) + 1}) {
          const auto [row, column] =
              transposed ? std::pair(along, lane / 4) : std::pair(lane / 4, along);
          expected.push_back(rows[31 - ((8 * matrix) + row)][column]);
        }
      }
    }
  }
  EXPECT_EQ(view_as<std::uint16_t>(simt::probe_load_matrices(words)), expected);
}

TEST_P(TensorCore, AsyncCopiesFillWhatTheyDoNotReadWithZeros) {
  const Words words = random_words(128);
  const auto bytes = view_as<std::uint8_t>(words);
  std::vector<std::uint8_t> expected;
  for (const int size : {4, 8, 16}) {
    for (int at = 0; at < 32 * size; ++at) {
      expected.push_back(at % size < at / size % (size + 1) ? bytes[at] : 0);
    }
  }
  EXPECT_EQ(view_as<std::uint8_t>(simt::probe_async_copies(words)), expected);
}

TEST_P(TensorCore, APipelinedGemmWithRaggedEdgesIsExact) {
  const std::vector<float> values = small_integers((gemm_m + gemm_n) * gemm_k);
  std::vector<float> expected(std::size_t{gemm_m} * gemm_n);
  for (int at = 0; at < gemm_m * gemm_n; ++at) {
    for (int k = 0; k < gemm_k; ++k) {
      expected[at] += values[(at / gemm_n * gemm_k) + k] *
                      values[(gemm_m * gemm_k) + (k * gemm_n) + (at % gemm_n)];
    }
  }
  for (const DType dtype : dtypes) {
    EXPECT_EQ(view_as<float>(simt::probe_gemm(dtype, packed_as(dtype, values))), expected)
        << to_string(dtype);
  }
}

}  // namespace
}  // namespace pumice::test
