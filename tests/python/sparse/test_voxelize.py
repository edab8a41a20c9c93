import math

import pytest
import torch

from pumice.sparse import devoxelize, voxelize
from sparse.devices import on_cpu_and_cuda, on_every_backend, on_hardware
from sparse.rows_reference import (
    DTYPES,
    assert_reduces,
    assert_rounded,
    lists_of,
    with_threads,
)


def expected_voxels(points, batch, size, origin, shape):
    cells = ((points - points.new_tensor(origin)) / points.new_tensor(size)).floor()
    inside = ((cells >= 0) & (cells < torch.tensor(shape))).all(1)
    rows = torch.cat([batch[inside, None], cells[inside].long()], 1)
    indices, inverse = rows.unique(dim=0, return_inverse=True)
    return indices, torch.full_like(batch, -1).masked_scatter(inside, inverse)


@on_every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("axes", [1, 2, 3, 4])
def test_cells_of_points_on_edges_and_outside(dtype, axes):
    points = (torch.randint(-12, 30, (3001, 5)).to(dtype) * 0.05)[:, :axes]
    points[:5, 0] = torch.tensor([math.nan, math.inf, -math.inf, 1e30, -1e30])
    batch = torch.randint(3, (3001,))
    size, origin, shape = [0.1, 0.15, 0.3, 0.2][:axes], [-0.3] * axes, [15, 9, 4, 7][:axes]
    x, voxel_of_point = voxelize(
        points, torch.ones(3001, 1), size, origin=origin, spatial_shape=shape, batch=batch
    )
    indices, expected = expected_voxels(points, batch, size, origin, shape)
    assert (x.spatial_shape, x.batch_size) == (tuple(shape), 3)
    assert x.indices.tolist() == indices.tolist()
    assert torch.equal(voxel_of_point, expected)


@on_every_backend
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduce", ["mean", "sum", "max"])
def test_features_and_their_gradient(dtype, reduce):
    points = torch.cat([torch.randn(400, 2), torch.full((600, 2), 0.1)])[torch.randperm(1000)]
    for channels in 3, 41:
        features = torch.randn(1000, channels).to(dtype).requires_grad_()
        x, voxel_of_point = voxelize(points, features, 0.5, origin=(-1, -1), reduce=reduce)
        assert (voxel_of_point == -1).any()
        assert_reduces(x.features, features, lists_of(voxel_of_point, len(x.features)), reduce)


@on_cpu_and_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_default_grid_just_holds_every_point(dtype):
    for size in 0.1, 0.3, 1 / 3, 0.7:
        points = torch.randint(-50, 50, (200, 3)).to(dtype) * 0.1
        x, voxel_of_point = voxelize(points, torch.ones(200, 1), size)
        assert voxel_of_point.min() == 0
        assert x.indices.amin(0).tolist() == [0] * 4
        assert (x.indices.amax(0) + 1).tolist() == [1, *x.spatial_shape]


@on_hardware
def test_a_huge_grid_on_any_number_of_threads():
    points = (torch.rand(70_000, 3, dtype=torch.float64) * 2e4 + 6e6).repeat(2, 1)
    features = torch.randn(140_000, 2)
    (x, ids), (y, other_ids) = (
        with_threads(count, lambda: voxelize(points, features, 0.01)) for count in (1, 3)
    )
    assert math.prod(x.spatial_shape) > 2**62
    cells = ((points - points.amin(0)) / 0.01).floor().int()
    assert torch.equal(x.indices[ids, 1:], cells)
    assert torch.equal(x.features[ids[:70_000]], (features[:70_000] + features[70_000:]) / 2)
    assert torch.equal(ids, other_ids)
    assert torch.equal(x.features, y.features)


@on_cpu_and_cuda
def test_no_points():
    features = torch.empty(0, 2, requires_grad=True)
    x, voxel_of_point = voxelize(torch.empty(0, 3), features, 1.0, batch_size=2)
    assert (x.indices.shape, x.batch_size) == ((0, 4), 2)
    spread = devoxelize(x.features, voxel_of_point)
    assert torch.autograd.grad(spread.sum(), features)[0].shape == (0, 2)
    assert devoxelize(x.features, torch.tensor([-1]), 5).tolist() == [[5, 5]]


@on_every_backend
@pytest.mark.parametrize("dtype", DTYPES)
def test_devoxelize_and_its_gradient(dtype):
    values = torch.randn(50, 2, 9).to(dtype).requires_grad_()
    ids = torch.cat([torch.randint(-1, 40, (300,)), torch.full((700,), 7)])
    wide = values.detach().double().requires_grad_()
    exact = wide[ids].where(ids[:, None, None] >= 0, -2).relu()
    output = devoxelize(values, ids, fill=-2).relu_()
    assert torch.equal(output.double(), exact)
    grad = torch.randn_like(output)
    assert_rounded(
        torch.autograd.grad(output, values, grad)[0],
        torch.autograd.grad(exact, wide, grad.double())[0],
    )


@on_cpu_and_cuda
@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.int64, torch.float64])
def test_devoxelize_takes_labels(dtype):
    labels = torch.tensor([0, 9, 3, 9, 1, 9]).to(dtype)[::2]
    spread = devoxelize(labels, torch.tensor([1, -1, 0, 2], dtype=torch.int32), fill=1)
    assert torch.equal(spread, torch.tensor([3, 1, 0, 1]).to(dtype))


@on_cpu_and_cuda
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"points": torch.ones(3, 5)}, r"points to be .* got torch.float32 of shape \[3, 5\]"),
        ({"points": torch.tensor([[0], [math.nan], [1]])}, r"finite.* got \[nan\] in row 1"),
        ({"features": torch.ones(2, 1)}, r"features to be of shape \[3, channels\]"),
        ({"features": torch.ones(3, 1, dtype=torch.int64)}, "float16, got torch.int64"),
        ({"voxel_size": 0}, "voxel_size to be positive"),
        ({"voxel_size": [1, 1]}, "voxel_size to be 3 numbers"),
        ({"voxel_size": 1e-12}, r"from 1 to 2\^31 - 1 on each axis"),
        ({"spatial_shape": [2**30] * 3}, r"fewer than 2\^63 cells"),
        ({"origin": [0, math.nan, 0], "spatial_shape": [1] * 3}, "origin to be finite"),
        ({"batch": torch.tensor([0, -1, 0])}, "got -1 in row 1"),
        ({"batch": torch.tensor([0, 0, 2]), "batch_size": 2}, "below 2, got 2 in row 2"),
        ({"batch": torch.zeros(3)}, "batch to be an int32 or int64 vector"),
        ({"reduce": "max_or_zero"}, "reduce to be one of"),
    ],
)
def test_voxelize_refuses(device, change, message):
    arguments = {"points": torch.eye(3), "features": torch.ones(3, 1), "voxel_size": 0.5}
    for name, value in change.items():
        arguments[name] = value.to(device) if torch.is_tensor(value) else value
    with pytest.raises(ValueError, match=f"voxelize: .*{message}"):
        voxelize(**arguments)


@on_cpu_and_cuda
@pytest.mark.parametrize("voxel", [-2, 3, 2**32])
def test_devoxelize_refuses_a_voxel_that_is_not_there(voxel):
    with pytest.raises(ValueError, match=f"below 3, the number of voxels, got {voxel}"):
        devoxelize(torch.ones(3, 2), torch.tensor([0, voxel]))


@on_cpu_and_cuda
def test_devoxelize_has_a_second_derivative():
    values, weight = torch.ones(1, 1, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    loss = (devoxelize(values, torch.tensor([0, -1, 0])) * weight).sum()
    (grad,) = torch.autograd.grad(loss, values, create_graph=True)
    assert torch.autograd.grad(grad.square().sum(), weight)[0] == 24
