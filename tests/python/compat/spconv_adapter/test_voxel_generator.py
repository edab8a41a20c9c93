import math

import numpy as np
import pytest
import torch

from pumice.compat._spconv.cumm import tensorview
from pumice.compat._spconv.pytorch.utils import PointToVoxel, gather_features_by_pc_voxel_id
from pumice.compat._spconv.utils import Point2VoxelCPU2d
from sparse.devices import on_cpu_and_cuda

GRID = ([1.0, 0.5], [0, 0, 4, 1], 3, 2, 2)
POINTS = torch.tensor(
    [
        [3.5, 0.25, 1],
        [0.5, 0.75, 2],
        [4.0, 0.25, 3],  # on the far edge
        [1.5, 0.25, 4],  # one voxel too many
        [3.0, 0.00, 5],
        [3.5, 0.25, 6],  # one point too many
        [math.nan, 0, 7],
    ]
)


@on_cpu_and_cuda
def test_order_and_caps(device):
    generator = PointToVoxel(*GRID, device)
    voxels, cells, counts, ids = generator.generate_voxel_with_id(POINTS.to(device))
    assert generator.grid_size == [2, 4]
    assert voxels[..., 2].tolist() == [[1, 5], [2, 0]]
    assert (cells.tolist(), counts.tolist()) == ([[0, 3], [1, 0]], [2, 1])
    assert ids.tolist() == [0, 1, -1, -1, 0, 0, -1]
    assert (cells.dtype, counts.dtype, ids.dtype) == (torch.int32, torch.int32, torch.int64)
    spread = gather_features_by_pc_voxel_id(torch.tensor([8, 9]), ids, invalid_value=-5)
    assert spread.tolist() == [8, 9, -5, -5, 8, 8, -5]


@on_cpu_and_cuda
def test_each_voxel_is_padded_with_its_own_mean(device):
    voxels, _, _ = PointToVoxel(*GRID[:4], 4, device)(POINTS.to(device).double(), empty_mean=True)
    assert voxels.dtype == torch.float32
    assert voxels[..., 2].tolist() == [[1, 5, 6, 4], [2, 2, 2, 2]]


@on_cpu_and_cuda
def test_no_points(device):
    results = PointToVoxel(*GRID, device)(POINTS[:0].to(device))
    assert [x.shape for x in results] == [(0, 2, 3), (0, 2), (0,)]


def test_arrays_that_are_reversed_or_read_only():
    points = POINTS.flip(0).numpy()[::-1]
    points.flags.writeable = False
    results = Point2VoxelCPU2d(*GRID).point_to_voxel(tensorview.from_numpy(points))
    for result, expected in zip(results, PointToVoxel(*GRID)(POINTS), strict=True):
        assert np.array_equal(result.numpy(), expected.numpy())
        assert not np.shares_memory(result.numpy(), result.numpy_view())


def test_refusals():
    with pytest.raises(ValueError, match=r"shape \[points, 3\], got \[7, 2\]"):
        PointToVoxel(*GRID)(POINTS[:, :2])
    with pytest.raises(ValueError, match="a range of 1 to"):
        PointToVoxel([1, 1], [0, 4, 0, 1], 3, 2, 2)
    with pytest.raises(ValueError, match="max_num_voxels to be at least 1, got -1"):
        PointToVoxel(*GRID[:3], -1, 2)
    with pytest.raises(TypeError, match="from_numpy"):
        Point2VoxelCPU2d(*GRID).point_to_voxel(POINTS.numpy())
