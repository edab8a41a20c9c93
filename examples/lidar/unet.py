"""A U-Net over the occupied voxels, which ends with a class for each point."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pumice import sparse
from pumice.sparse import SparseTensor

WIDTHS = (16, 32, 48, 64, 96)


def activation(channels: int) -> nn.Module:
    return sparse.Pointwise(nn.BatchNorm1d(channels), nn.ReLU(inplace=True))


def block(inputs: int, outputs: int) -> nn.Module:
    convolution = sparse.SubmanifoldConv3d(inputs, outputs, 3, bias=False)
    return sparse.Sequential(convolution, activation(outputs))


def grid_for(cells: Tensor) -> list[int]:
    """Each axis is a multiple of the total stride, or its last cells would be dropped."""
    if torch.compiler.is_exporting():
        return [2**20] * 3  # An exported graph has one grid for all scans. Its size costs nothing.
    multiple = 2 ** (len(WIDTHS) - 1)
    return [(int(far) // multiple + 1) * multiple for far in cells.T.contiguous().amax(1)]


class Level(nn.Module):
    """Goes down to the levels of half the resolution, and comes back to the same voxels."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__()
        fine, coarse, *rest = widths
        self.down = sparse.Sequential(
            sparse.Conv3d(fine, coarse, 2, stride=2, bias=False),
            activation(coarse),
            block(coarse, coarse),
            Level(widths[1:]) if rest else block(coarse, coarse),
        )
        self.up = sparse.InverseConv3d(coarse, fine, 2, stride=2, bias=False)
        self.merge = sparse.Sequential(activation(2 * fine), block(2 * fine, fine))

    def forward(self, x: SparseTensor) -> SparseTensor:
        context = self.up(self.down(x), x)
        merged: SparseTensor = self.merge(
            x.with_features(torch.cat([x.features, context.features], 1))
        )
        return merged


class UNet(nn.Module):
    def __init__(self, features: int, classes: int, voxel_size: float) -> None:
        super().__init__()
        self.voxel_size = voxel_size
        width = WIDTHS[0]
        self.body = sparse.Sequential(
            block(features + 3, width), block(width, width), Level(WIDTHS)
        )
        self.head = nn.Sequential(
            nn.Linear(width + features + 3, 32), nn.ReLU(inplace=True), nn.Linear(32, classes)
        )

    def forward(self, xyz: Tensor, features: Tensor, batch: Tensor | None = None) -> Tensor:
        """Each point's scores for the classes."""
        cells = (xyz - xyz.T.contiguous().amin(1)) / self.voxel_size
        features = torch.cat([features, cells.frac() - 0.5], 1)
        voxels, voxel_of_point = sparse.voxelize(
            cells, features, 1.0, origin=(0, 0, 0), spatial_shape=grid_for(cells), batch=batch
        )
        context = sparse.devoxelize(self.body(voxels).features, voxel_of_point)
        scores: Tensor = self.head(torch.cat([context, features], 1))
        return scores
