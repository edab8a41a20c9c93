"""The voxel generators that work on NumPy arrays.

There is no VoxelGenerator or VoxelGeneratorV2: OpenPCDet would take either to mean spconv 1.
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch

from pumice.compat._spconv.cumm import tensorview
from pumice.compat._spconv.pytorch.utils import PointToVoxel

_Results = tuple[tensorview.Tensor, ...]


class _Point2VoxelCPU:
    _dimensions: ClassVar[int]

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        if len(vsize_xyz) != self._dimensions:
            raise ValueError(
                f"{type(self).__name__}: expected vsize_xyz to be {self._dimensions} numbers, "
                f"got {vsize_xyz!r}"
            )
        self._generator = PointToVoxel(
            vsize_xyz, coors_range_xyz, num_point_features, max_num_voxels, max_num_points_per_voxel
        )
        self.grid_size = self._generator.grid_size

    def point_to_voxel(self, points: tensorview.Tensor, clear_voxels: bool = True) -> _Results:
        """The voxels' points padded with zeros, their cells as zyx, and their counts."""
        return self._generate(points, empty_mean=False)

    def point_to_voxel_empty_mean(
        self, points: tensorview.Tensor, clear_voxels: bool = True
    ) -> _Results:
        """The same, padded with each voxel's mean."""
        return self._generate(points, empty_mean=True)

    def _generate(self, points: tensorview.Tensor, empty_mean: bool) -> _Results:
        if not isinstance(points, tensorview.Tensor):
            raise TypeError(
                f"{type(self).__name__}: expected points to come from tensorview.from_numpy, "
                f"got {type(points).__name__}"
            )
        # torch takes neither negative strides nor read-only memory.
        array = np.require(points.numpy_view(), requirements=["C_CONTIGUOUS", "WRITEABLE"])
        results = self._generator(torch.from_numpy(array), empty_mean=empty_mean)
        return tuple(tensorview.from_numpy(each.numpy()) for each in results)


class Point2VoxelCPU1d(_Point2VoxelCPU):
    _dimensions = 1


class Point2VoxelCPU2d(_Point2VoxelCPU):
    _dimensions = 2


class Point2VoxelCPU3d(_Point2VoxelCPU):
    _dimensions = 3


class Point2VoxelCPU4d(_Point2VoxelCPU):
    _dimensions = 4
