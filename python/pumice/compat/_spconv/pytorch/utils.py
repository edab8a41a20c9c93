"""spconv's voxel generator for tensors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from pumice._C import Reduction
from pumice.sparse import devoxelize
from pumice.sparse._internal import find_voxels, gather_rows, reduce_rows

_OP = "PointToVoxel"


class PointToVoxel:
    """Takes its arguments as xyz, and gives its attributes and the voxels' cells as zyx.

    Voxels are numbered by their first point, and keep their first points. Nothing is kept between
    calls, so the padding is cleared whatever `clear_voxels` says.
    """

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        self.ndim = len(vsize_xyz)
        if len(coors_range_xyz) != 2 * self.ndim or not 1 <= self.ndim <= 4:
            raise ValueError(
                f"{_OP}: expected one to four voxel sizes, and as many minima and then maxima, "
                f"got {vsize_xyz!r} and {coors_range_xyz!r}"
            )
        for name, count, least in [
            ("num_point_features", num_point_features, self.ndim),
            ("max_num_voxels", max_num_voxels, 1),
            ("max_num_points_per_voxel", max_num_points_per_voxel, 1),
        ]:
            if count < least:
                raise ValueError(f"{_OP}: expected {name} to be at least {least}, got {count}")
        # spconv works the grid out in float32, and rounds halves up.
        numbers = [float(each) for each in (*vsize_xyz, *coors_range_xyz)]
        size, low, high = (
            torch.tensor(numbers, dtype=torch.float32, device="cpu").view(3, -1).flip(1)
        )
        cells = ((high - low) / size).tolist()
        if not (bool((size > 0).all()) and all(0.5 <= each < 2**31 for each in cells)):
            raise ValueError(
                f"{_OP}: expected positive voxel sizes, and a range of 1 to 2^31 - 1 voxels on "
                f"each axis, got {vsize_xyz!r} and {coors_range_xyz!r}"
            )
        self.vsize: list[float] = size.tolist()
        self.coors_range: list[float] = low.tolist() + high.tolist()
        self.grid_size = [math.floor(each + 0.5) for each in cells]
        self.grid_stride = [math.prod(self.grid_size[axis + 1 :]) for axis in range(self.ndim)]
        self.num_point_features = num_point_features
        self.max_num_voxels = max_num_voxels
        self.max_num_points_per_voxel = max_num_points_per_voxel
        self.device = torch.device(device)

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """float32 [voxels, points, features], int32 cells, and int32 counts of points kept."""
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The same, and each point's voxel: int64, -1 if it was dropped."""
        if not isinstance(pc, Tensor) or pc.shape[1:] != (self.num_point_features,):
            received = list(pc.shape) if isinstance(pc, Tensor) else type(pc).__name__
            raise ValueError(
                f"{_OP}: expected pc to be a tensor of shape [points, {self.num_point_features}], "
                f"got {received}"
            )
        if pc.device.type != self.device.type:
            raise ValueError(f"{_OP}: expected pc to be on {self.device}, got {pc.device}")
        pc = pc.detach()
        origin = self.coors_range[: self.ndim]
        voxels = find_voxels(
            _OP, pc[:, : self.ndim], origin[::-1], self.vsize[::-1], [1, *self.grid_size[::-1]],
            earliest=self.max_num_voxels,
        )  # fmt: skip
        slots = self.max_num_points_per_voxel
        assert voxels.points.spans is not None
        counts = voxels.points.spans[:, 1].clamp_(max=slots)
        rows = pc.float()
        if empty_mean:
            filler = reduce_rows(_OP, rows, voxels.points, Reduction.mean)
        else:
            filler = rows.new_zeros(self.num_point_features)
        padded = gather_rows(_OP, rows, voxels.points, slots, filler)
        cells = voxels.indices[:, 1:].flip(1)
        return padded, cells, counts.contiguous(), voxels.voxel_of_point.long()


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    """Gives each point its voxel's row."""
    return devoxelize(seg_res_features, pc_voxel_id.to(seg_res_features.device), invalid_value)
