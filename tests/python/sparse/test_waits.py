"""On CUDA a new map costs at most one wait for the device, and a reused one none."""

import pytest
import torch

from pumice import sparse
from pumice.sparse import SparseTensor
from sparse.conv_reference import ALGORITHMS, random_indices, random_tensor
from sparse.devices import on_cuda
from sparse.waits import waits_of

SHAPE = (5, 6, 7)


def train(layer, x, *others):
    y = layer(x.with_features(x.features.detach().requires_grad_()), *others)
    (y.features if isinstance(y, SparseTensor) else y).sum().backward()
    return y


@on_cuda
@pytest.mark.parametrize(
    ("make", "first"),
    [
        *[(lambda a=a: sparse.SubmanifoldConv3d(4, 4, 3, algorithm=a), 0) for a in ALGORITHMS],
        (lambda: sparse.Conv3d(4, 4, 3, 2), 1),
        (lambda: sparse.ConvTranspose3d(4, 4, 2, 2), 1),
        (lambda: sparse.MaxPool3d(2), 1),
        (sparse.GlobalAvgPool, 0),
        (lambda: SparseTensor.to_dense, 0),
    ],
)
def test_a_layer_waits_only_to_count_new_cells(make, first):
    layer, x = make(), random_tensor(SHAPE, rows=40)
    assert [waits_of(train, layer, x)[0] for _ in range(2)] == [first, 0]


@on_cuda
@pytest.mark.parametrize("how", ["error", "first", "mean"])
def test_a_tensor_waits_once_to_check_its_indices(how):
    indices = random_indices(SHAPE, 2, 40)
    indices = indices if how == "error" else indices.repeat(2, 1)
    count, x = waits_of(
        SparseTensor, torch.ones(len(indices), 4), indices, SHAPE, 2, duplicates=how
    )
    assert (count, waits_of(sparse.SubmanifoldConv3d(4, 4, 3), x)[0]) == (1, 0)


@on_cuda
def test_an_inverse_layer_and_a_sum():
    x, up = random_tensor(SHAPE, rows=40), sparse.InverseConv3d(4, 4, 2, 2)
    y = sparse.Conv3d(4, 4, 2, 2)(x)
    twin = SparseTensor(y.features, y.indices, y.spatial_shape, 2)
    assert waits_of(lambda: x + train(up, y, x))[0] == 0
    assert [waits_of(up, twin, x)[0] for _ in range(2)] == [1, 0]


@on_cuda
def test_changed_indices_are_checked_once_more():
    layer, x = sparse.SubmanifoldConv3d(4, 4, 3), random_tensor(SHAPE, rows=40)
    x.indices[:, 0] = 1 - x.indices[:, 0]
    assert [waits_of(layer, x)[0] for _ in range(2)] == [1, 0]


@on_cuda
def test_only_the_users_own_inference_tensor_is_compared_with_a_wait():
    layer = sparse.SubmanifoldConv3d(4, 4, 3)
    with torch.inference_mode():
        x = random_tensor(SHAPE, rows=40)
        y = sparse.MaxPool3d(2)(x)
        for tensor, waits in (x, 1), (y, 0):
            assert waits_of(layer, tensor)[0] == waits
            tensor.indices[:, 1:] = tensor.indices[:, 1:].amax(0) - tensor.indices[:, 1:]
            fresh = SparseTensor(tensor.features, tensor.indices.clone(), tensor.spatial_shape, 2)
            assert torch.equal(layer(tensor).features, layer(fresh).features)
            assert waits_of(layer, tensor)[0] == waits


@on_cuda
def test_the_results_of_an_inference_tensor_need_no_wait():
    layer, up = sparse.SubmanifoldConv3d(4, 4, 3), sparse.InverseConv3d(4, 4, 2, 2)
    with torch.inference_mode():
        x = random_tensor(SHAPE, rows=40)
        for y in layer(x), x + layer(x), up(sparse.MaxPool3d(2)(x), x):
            assert waits_of(lambda y=y: layer(y + layer(y)).to_dense())[0] == 0
            assert torch.equal(y.indices, x.indices)


@on_cuda
def test_voxels_and_dense_tensors_wait_once_for_their_count():
    points, batch = torch.rand(300, 3) * 5, torch.randint(2, (300,))
    grid = {"origin": [0] * 3, "spatial_shape": SHAPE, "batch": batch, "batch_size": 2}
    count, (x, _) = waits_of(sparse.voxelize, points, torch.ones(300, 2), 1, **grid)
    assert (count, waits_of(SparseTensor.from_dense, x.to_dense())[0]) == (1, 1)
