// A random point cloud of sheets, poles and balls, as voxels with their neighbours.
#pragma once

#include <pumice/sparse.h>
#include <pumice/sparse_ops.h>

#include <array>
#include <cmath>
#include <random>

#include "memory.h"

enum class Shape : std::uint8_t { sheet, pole, ball };
constexpr int shape_count = 3;
constexpr std::int64_t grid_size = 64;
constexpr std::int64_t taps = 27;

struct Cloud {
  Floats points;  // [points, 3], within the unit cube
  std::vector<Shape> shapes;
};

struct Scene {
  std::int64_t rows = 0;
  std::vector<Shape> shapes;
  std::vector<std::int32_t> neighbours;  // [taps, rows]
};

inline void add_shape(Cloud& cloud, Shape shape, std::mt19937& random) {
  std::uniform_real_distribution<float> draw(-1, 1);
  const auto draw_point = [&] { return std::array{draw(random), draw(random), draw(random)}; };
  const std::array centre = draw_point();
  std::array reach{0.04F, 0.04F, 0.04F};
  if (shape != Shape::ball) {
    reach.fill(shape == Shape::sheet ? 0.08F : 0.01F);
    reach.at(random() % 3) = shape == Shape::sheet ? 0.004F : 0.25F;
  }
  for (int attempt = 0; attempt < 800; ++attempt) {
    const std::array offset = draw_point();
    if (shape == Shape::ball && std::hypot(offset[0], offset[1], offset[2]) > 1) continue;
    for (int axis = 0; axis < 3; ++axis) {
      cloud.points.push_back(0.5F + (0.4F * centre.at(axis)) + (reach.at(axis) * offset.at(axis)));
    }
    cloud.shapes.push_back(shape);
  }
}

inline std::vector<std::int32_t> neighbours_of(std::vector<std::int32_t>& indices) {
  const std::int64_t rows = std::ssize(indices) / 4;
  std::vector<std::int32_t> checked(indices.size());
  std::vector<std::int64_t> keys(rows);
  std::vector<std::int32_t> order(rows);
  const pumice::SparseSites sites{.dimensions = 3,
                                  .batch_size = 1,
                                  .shape = {grid_size, grid_size, grid_size},
                                  .indices = buffer_of(checked),
                                  .keys = buffer_of(keys),
                                  .order = buffer_of(order)};
  run(pumice::sparse_index,
      pumice::SparseIndex{.indices = view_of(indices, {rows, 4}), .sites = sites});

  std::vector<std::int32_t> neighbours(taps * rows);
  const pumice::SparseWindow window{.kernel = {3, 3, 3}, .padding = {1, 1, 1}};
  pumice::sparse_link(sites, sites, window, /*submanifold=*/true, buffer_of(neighbours));
  return neighbours;
}

inline Scene random_scene(std::mt19937& random) {
  Cloud cloud;
  for (int each = 0; each < 6 * shape_count; ++each) {
    add_shape(cloud, static_cast<Shape>(each % shape_count), random);
  }

  const std::int64_t count = std::ssize(cloud.shapes);
  const std::array origin{0.0, 0.0, 0.0};
  const std::array size{1.0 / grid_size, 1.0 / grid_size, 1.0 / grid_size};
  const std::array<std::int64_t, 4> grid{1, grid_size, grid_size, grid_size};
  std::vector<std::int32_t> voxel_of_point(count);
  std::vector<std::int32_t> members(count);
  std::vector<std::int32_t> spans(2 * count);
  std::vector<std::int32_t> indices(4 * count);
  Scene scene;
  // Voxels come sorted, so the table's columns will be in row order.
  scene.rows = pumice::voxelize("random_scene", {.points = view_of(cloud.points, {count, 3}),
                                                 .origin = origin,
                                                 .size = size,
                                                 .grid = grid,
                                                 .voxel_of_point = buffer_of(voxel_of_point),
                                                 .members = buffer_of(members),
                                                 .spans = buffer_of(spans),
                                                 .indices = buffer_of(indices)});
  for (std::int64_t row = 0; row < scene.rows; ++row) {
    scene.shapes.push_back(cloud.shapes[members[spans[2 * row]]]);
  }
  indices.resize(4 * scene.rows);
  scene.neighbours = neighbours_of(indices);
  return scene;
}
