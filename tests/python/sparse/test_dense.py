import math

import pytest
import torch

from pumice.sparse import SparseTensor
from sparse.conv_reference import random_indices
from sparse.devices import on_cpu_and_cuda, on_every_backend, on_hardware
from sparse.rows_reference import DTYPES, random_tensor

both_layouts = pytest.mark.parametrize("channels_first", [True, False])


def scattered(x, channels_first):
    dense = x.features.new_zeros(x.batch_size, *x.spatial_shape, x.features.shape[1])
    dense = dense.index_put(tuple(x.indices.long().T), x.features)
    return dense.movedim(-1, 1) if channels_first else dense


@on_cpu_and_cuda
@both_layouts
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize(
    ("shape", "channels"), [((1,), 4), ((9,), 1), ((90, 70), 33), ((3, 4, 5, 6), 2)]
)
def test_to_dense_and_its_gradient(channels_first, dtype, shape, channels):
    x = random_tensor(shape, 3, math.prod(shape), channels, dtype)
    dense, expected = x.to_dense(channels_first=channels_first), scattered(x, channels_first)
    assert dense.is_contiguous()
    assert torch.equal(dense, expected)
    drawn = torch.randn_like(dense)
    for grad in drawn, drawn.mT.contiguous().mT, drawn[:1].expand_as(drawn):
        ours, theirs = (
            torch.autograd.grad(y, x.features, grad, retain_graph=True)[0]
            for y in (dense, expected)
        )
        assert torch.equal(ours, theirs)


@on_every_backend
@both_layouts
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64, torch.int8, torch.int32, torch.int64])
def test_from_dense_finds_a_single_channel_in_any_layout(channels_first, dtype):
    cells = random_indices((40, 37), 2, 300).unique(dim=0)
    features = torch.eye(35)[torch.arange(300) % 35].neg().to(dtype)  # with negative zeros
    if not dtype.is_floating_point:
        features[0] = torch.iinfo(dtype).min
    dense = scattered(SparseTensor(features, cells, (40, 37), 2), channels_first)
    dense = dense.where(dense != 0, torch.tensor(-0.0).to(dtype))
    for view in dense, dense.contiguous(), dense.mT.contiguous().mT:
        x = SparseTensor.from_dense(view, channels_first=channels_first)
        assert (x.spatial_shape, x.batch_size) == ((40, 37), 2)
        assert torch.equal(x.indices, cells)
        assert torch.equal(x.features, features)


@on_cpu_and_cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("channels", [2, 4, 8])
def test_from_dense_sees_each_channel_of_a_wide_load(dtype, channels):
    dense = torch.eye(channels + 1)[None, :, 1:].neg().to(dtype)  # with negative zeros
    x = SparseTensor.from_dense(dense.contiguous(), channels_first=False)
    assert x.indices[:, 1].tolist() == list(range(1, channels + 1))


@on_cpu_and_cuda
def test_nan_is_not_zero():
    x = SparseTensor.from_dense(torch.tensor([[[0.0, math.nan, 0.0]]]))
    assert x.indices.tolist() == [[0, 1]]


@on_cpu_and_cuda
def test_a_round_trip_has_derivatives_of_any_order():
    x = random_tensor((3, 4), 2, 9, 2, torch.float64)

    def round_trip(features):
        return SparseTensor.from_dense(x.with_features(features).to_dense() ** 3).features

    assert torch.autograd.gradcheck(round_trip, x.features)
    assert torch.autograd.gradgradcheck(round_trip, x.features)


@on_cpu_and_cuda
@both_layouts
def test_no_rows_and_no_channels(channels_first):
    for rows, channels in (0, 3), (5, 0):
        x = random_tensor((4, 5), 2, rows, channels)
        dense = x.to_dense(channels_first=channels_first)
        assert torch.equal(dense, scattered(x, channels_first))
        again = SparseTensor.from_dense(dense, channels_first=channels_first)
        assert again.features.shape == (0, channels)


@on_hardware
@pytest.mark.slow
def test_offsets_beyond_2_to_the_31():
    x = SparseTensor(
        torch.tensor([[5, 7]], dtype=torch.uint8), torch.tensor([[0, 2**30]]), [2**30 + 1], 1
    )
    dense = x.to_dense()
    assert dense[0, :, -2:].tolist() == [[0, 5], [0, 7]]
    again = SparseTensor.from_dense(dense)
    assert (again.indices.tolist(), again.features.tolist()) == ([[0, 2**30]], [[5, 7]])


def test_a_matrix_or_an_empty_grid_is_refused():
    with pytest.raises(ValueError, match=r"from_dense: .* got \[4, 5\]"):
        SparseTensor.from_dense(torch.ones(4, 5))
    with pytest.raises(ValueError, match=r"from_dense: .* a cell on each axis, got \[1, 2, 0\]"):
        SparseTensor.from_dense(torch.ones(1, 2, 0))
