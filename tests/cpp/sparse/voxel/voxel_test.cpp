#include <gtest/gtest.h>

#include <array>

#include "support/backends.h"
#include "support/sparse_rows.h"

namespace pumice::test {
namespace {

TEST(SparseVoxel, VoxelizesInEitherOrder) {
  const Floats pattern = {2.5, 1, 0, 3.9, NAN, 0, 2, 0.5, 3, 0, -0.1, 0, 1e30, 0, 1, 0};
  Floats points;
  for (int i = 0; i < 40; ++i) points.insert(points.end(), pattern.begin(), pattern.end());
  const std::array origin = {0.0, 0.0};
  const std::array size = {1.0, 2.0};
  const std::array<std::int64_t, 3> grid = {1, 3, 2};
  for_each_backend([&](Backend) {
    for (const bool by_appearance : {false, true}) {
      Integers voxel_of(320);
      Integers members(320);
      Integers spans(4);
      Integers indices(6);
      EXPECT_EQ(2, voxelize("test", {matrix(buffer(points), 2),
                                     {},
                                     origin,
                                     size,
                                     grid,
                                     by_appearance,
                                     buffer(voxel_of),
                                     buffer(members),
                                     buffer(spans),
                                     buffer(indices)}));
      EXPECT_EQ(indices,
                by_appearance ? Integers({0, 2, 0, 0, 0, 1}) : Integers({0, 0, 1, 0, 1, 0}));
      EXPECT_EQ(Integers(voxel_of.end() - 8, voxel_of.end()),
                by_appearance ? Integers({0, 1, -1, 0, -1, -1, -1, -1})
                              : Integers({-1, 0, -1, -1, -1, -1, -1, 1}));

      Floats filler = {7, 7};
      Floats padded(2 * 41 * 2);
      gather_rows("test", matrix(buffer(points), 2), {vector(members), matrix(buffer(spans), 2)},
                  buffer(filler),
                  TensorView::contiguous(padded.data(), DType::float32, {2, 41, 2}));
      EXPECT_EQ(Floats(padded.end() - 4, padded.end()),
                by_appearance ? Floats({0, 3.9, 7, 7}) : Floats({1, 0, 7, 7}));
    }
  });
}

// Two sweeps down one axis, so each voxel gets two points.
TEST(SparseVoxel, ThreadsShareManyPoints) {
  Floats points(2 * many);
  for (int i = 0; i < 2 * many; ++i) points[i] = static_cast<float>(many - 1 - (i % many));
  const std::array origin = {-0.5};
  const std::array size = {1.0};
  const std::array<std::int64_t, 2> grid = {1, many};
  for_each_instruction_set([&](Backend) {
    for (const bool by_appearance : {false, true}) {
      Integers voxel_of(2 * many);
      Integers members(2 * many);
      Integers spans(2 * many);
      Integers indices(2 * many);
      ASSERT_EQ(many, voxelize("test", {matrix(buffer(points), 1),
                                        {},
                                        origin,
                                        size,
                                        grid,
                                        by_appearance,
                                        buffer(voxel_of),
                                        buffer(members),
                                        buffer(spans),
                                        buffer(indices)}));
      Floats filler = {-1};
      Floats gathered(2 * many);
      gather_rows("test", matrix(buffer(points), 1), {vector(members), matrix(buffer(spans), 2)},
                  buffer(filler),
                  TensorView::contiguous(gathered.data(), DType::float32, {many, 2, 1}));
      const Pooled sums = pooled(Reduction::sum, points, voxel_of, many, 1);
      for (int voxel = 0; voxel < many; ++voxel) {
        const int cell = by_appearance ? many - 1 - voxel : voxel;
        ASSERT_EQ(indices[(2 * voxel) + 1], cell);
        ASSERT_EQ(gathered[(2 * voxel) + 1], cell);
        ASSERT_EQ(sums.output[voxel], 2 * cell);
      }
      EXPECT_EQ(sums.grad_input, Floats(2 * many, 1));
    }
  });
}

}  // namespace
}  // namespace pumice::test
