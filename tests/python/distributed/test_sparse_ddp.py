"""A sparse network under DDP, when one rank's scene is empty."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ranks
from distributed.sharding import wholes
from optim.support import Case, assert_identical, assert_same_change, draw
from pumice import sparse


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(
            sparse.SubmanifoldConv3d(3, 16, 3, bias=False),
            sparse.Pointwise(nn.BatchNorm1d(16), nn.ReLU()),
        )
        self.down = nn.Sequential(
            sparse.Conv3d(16, 32, 2, stride=2, bias=False), sparse.Pointwise(nn.BatchNorm1d(32))
        )
        self.up = sparse.InverseConv3d(32, 16, 2, stride=2)
        self.pool = nn.Sequential(sparse.MaxPool3d(2), sparse.GlobalAvgPool())
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        fine = self.stem(x)
        y = fine + self.up(self.down(fine), like=fine)
        return self.head(y.features).square().sum() / 100 + self.pool(y).square().sum()


def scene(step, rank, empty_rank):
    generator = torch.Generator().manual_seed(10 * step + rank)
    rows = 0 if rank == empty_rank else 200
    indices = torch.randint(0, 10, (rows, 4), generator=generator)
    indices[:, 0] = 0
    features = draw((rows, 3), 10 * step + rank)
    return sparse.SparseTensor(features, indices, (10, 10, 10), 1, duplicates="mean")


def train(empty_rank):
    model = Network()
    parallel = dist.is_initialized()
    forward = nn.parallel.DistributedDataParallel(model) if parallel else model
    optimizer = Case("SGD", momentum=0.9).build(
        model.parameters(), max_grad_norm=1.0, state_bits=32
    )
    own = [dist.get_rank()] if parallel else [0, 1]
    for step in range(3):
        for rank in own:
            (forward(scene(step, rank, empty_rank)) / len(own)).backward()
        optimizer.step()
        assert not optimizer.step_skipped
        optimizer.zero_grad()
    assert all(each.isfinite().all() for each in model.buffers())
    return wholes(model.parameters())


@pytest.mark.parametrize("empty_rank", [0, 1])
def test_a_rank_without_voxels_keeps_in_step(empty_rank):
    first, second = ranks.run(train, 2, empty_rank)
    assert_identical(first, second)
    assert_same_change(first, train(empty_rank), wholes(Network().parameters()), 1e-3)
