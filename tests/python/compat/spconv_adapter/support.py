from functools import partial
from pathlib import Path

import torch

from compat import scripts
from pumice.compat._spconv import pytorch as spconv
from sparse.conv_reference import random_indices

run_script = partial(scripts.run, Path(__file__).parent)


def scene(rows=150, channels=3, shape=(7, 8, 9)):
    features = torch.randn(rows, channels, requires_grad=True)
    return spconv.SparseConvTensor(features, random_indices(shape, 2, rows), shape, 2)


def on_a_line(values, cells=None):
    indices = torch.tensor([[0, cell] for cell in cells or range(len(values))], dtype=torch.int32)
    return spconv.SparseConvTensor(torch.tensor(values)[:, None].requires_grad_(), indices, [8], 1)


def afresh(x):
    """The same tensor, knowing no maps."""
    return spconv.SparseConvTensor(x.features, x.indices.clone(), x.spatial_shape, x.batch_size)


def small_unet():
    return spconv.SparseSequential(
        spconv.SubMConv3d(3, 8, 3, indice_key="fine"),
        torch.nn.ReLU(),
        spconv.SparseConv3d(8, 6, 3, 2, 1, indice_key="down"),
        spconv.SubMConv3d(6, 5, 1),
        spconv.SparseMaxPool3d(2, indice_key="pool"),
        spconv.SparseInverseConv3d(5, 6, 2, "pool"),
        spconv.SparseInverseConv3d(6, 8, 3, "down"),
        spconv.SubMConv3d(8, 4, 3, indice_key="fine"),
    )


def results(network, x):
    """The output's indices and features, and every gradient."""
    y = network(x)
    leaves = [x.features, *network.parameters()]
    return [y.indices, y.features, *torch.autograd.grad(y.features.float().square().sum(), leaves)]


def assert_identical(first, second):
    for a, b in zip(first, second, strict=True):
        assert a.any()
        assert torch.equal(a, b)
