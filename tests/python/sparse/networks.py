"""Small networks with every kind of layer, for the tests of compiled and exported graphs."""

import torch
from torch import nn

from pumice import sparse
from pumice.compat._spconv import pytorch as spconv
from sparse.conv_reference import random_indices

SHAPE = (12, 13, 14)


def scan(kind, rows, shape=SHAPE):
    features = torch.randn(rows, 3, requires_grad=True)
    return kind(features, random_indices(shape, 2, rows), shape, 2)


def trained(model):
    """With statistics that a forgotten BatchNorm would not reproduce."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            nn.init.normal_(module.running_mean, std=0.1)
            nn.init.uniform_(module.running_var, 0.1, 0.3)
    return model.eval()


class Native(nn.Module):
    tensor = sparse.SparseTensor

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            sparse.SubmanifoldConv3d(3, 8, 3, bias=False),
            sparse.Pointwise(nn.BatchNorm1d(8), nn.ReLU()),
        )
        self.down = sparse.Conv3d(8, 6, 3, 2, 1)
        self.shortcut = sparse.Conv3d(8, 6, 3, 2, 1, groups=2)
        self.middle = sparse.SubmanifoldConv3d(6, 6, 3, bias=False)
        self.norm = nn.BatchNorm1d(6)
        self.up = sparse.InverseConv3d(6, 4, 3, 2, 1)
        self.merge = sparse.SubmanifoldConv3d(12, 5, 3)
        self.pool = sparse.MaxPool3d(2)
        self.grow = sparse.ConvTranspose3d(5, 2, 2, 2)

    def forward(self, x):
        x = self.stem(x)
        y = self.middle(self.down(x))
        y = y.with_features(self.norm(y.features).relu()) + self.shortcut(x)
        x = self.merge(x.with_features(torch.cat([x.features, self.up(y, x).features], 1)))
        pooled = self.pool(x)
        return x, self.grow(pooled), pooled.to_dense(), sparse.functional.global_avg_pool(y)


class Adapted(nn.Module):
    tensor = spconv.SparseConvTensor

    def __init__(self):
        super().__init__()
        self.stem = spconv.SparseSequential(
            spconv.SubMConv3d(3, 8, 3, bias=False, indice_key="fine"), nn.BatchNorm1d(8), nn.ReLU()
        )
        self.down = spconv.SparseSequential(
            spconv.SparseConv3d(8, 6, 3, 2, 1, bias=False, indice_key="down"),
            nn.BatchNorm1d(6),
            nn.ReLU(),
        )
        self.middle = spconv.SubMConv3d(6, 6, 3, bias=False)
        self.norm = nn.BatchNorm1d(6)
        self.up = spconv.SparseSequential(
            spconv.SubMConv3d(6, 6, 1), spconv.SparseInverseConv3d(6, 4, 3, "down")
        )
        self.join = spconv.JoinTable()
        self.merge = spconv.SubMConv3d(12, 5, 3, indice_key="fine")
        self.pool = spconv.SparseMaxPool3d(2)
        self.grow = spconv.SparseConvTranspose3d(5, 2, 2, 2)
        self.greatest = spconv.SparseSequential(
            spconv.SparseAvgPool3d(2), spconv.SparseGlobalMaxPool()
        )

    def forward(self, x):
        x = self.stem(x)
        y = self.down(x)
        y = y.replace_feature(self.norm(self.middle(y).features).relu()) + y
        x = self.merge(self.join([x, self.up(y)]))
        return x, self.grow(self.pool(x)), x.dense(), self.greatest(y)


class Points(nn.Module):
    """Takes plain tensors, and makes its sparse ones itself."""

    def __init__(self):
        super().__init__()
        self.layer = sparse.SubmanifoldConv3d(3, 4, 3)

    def forward(self, points, features):
        voxels, voxel_of_point = sparse.voxelize(
            points, features, 0.1, origin=(0.05, 0, 0), spatial_shape=(9, 10, 10)
        )
        cells = torch.cat([points[:, :1] * 2, points * 4], 1).long()
        merged = sparse.SparseTensor(features, cells, (4, 4, 4), 2, duplicates="mean")
        again = sparse.SparseTensor.from_dense(merged.to_dense())
        spread = sparse.devoxelize(self.layer(voxels).features, voxel_of_point, fill=-1)
        return spread, merged, sparse.functional.avg_pool(again, 2)


def leaves(outputs):
    return torch.utils._pytree.tree_leaves(outputs)


def assert_close(actual, expected, tolerance):
    """Indices must be equal, and in the same order."""
    for ours, eager in zip(leaves(actual), leaves(expected), strict=True):
        scale = float(eager.detach().abs().max()) if eager.numel() else 0
        limit = tolerance * scale if eager.is_floating_point() else 0
        torch.testing.assert_close(torch.as_tensor(ours), eager, rtol=0, atol=limit)
