import copy
import pickle

import pytest
import torch

from accuracy import relative_error
from pumice import _C
from pumice.sparse import Conv3d, SparseTensor, SubmanifoldConv2d, SubmanifoldConv3d, functional
from sparse.conv_reference import random_tensor
from sparse.devices import on_cpu_and_cuda, skip_where_it_would_stop_the_card

CELLS = torch.tensor([[0, 2, 7], [1, 0, 0], [0, 1, 3], [1, 2, 8]])
REPEATED = torch.tensor([[0, 2, 7], [0, 1, 3], [0, 2, 7], [0, 0, 0], [0, 2, 7], [0, 1, 3]])


def make(indices=CELLS, shape=(3, 9), batch_size=2, **options):
    features = torch.arange(float(len(indices)))[:, None]
    if torch.is_tensor(indices):
        indices = indices.to(features.device)
    return SparseTensor(features, indices, shape, batch_size, **options)


@on_cpu_and_cuda
def test_two_rows_in_one_cell_are_named():
    with pytest.raises(ValueError, match=r"rows 1 and 5 both at \[0, 1, 3\] \(repeated rows: 3\)"):
        make(REPEATED)


@on_cpu_and_cuda
@pytest.mark.parametrize(
    ("how", "features", "grad"),
    [
        ("first", [0, 1, 3], [1, 1, 0, 1, 0, 0]),
        ("sum", [6, 6, 3], [1, 1, 1, 1, 1, 1]),
        ("mean", [2, 3, 3], [1 / 3, 1 / 2, 1 / 3, 1, 1 / 3, 1 / 2]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_chosen_merge(how, features, grad, dtype):
    given = torch.arange(6, dtype=dtype)[:, None].requires_grad_()
    x = SparseTensor(given, REPEATED.to(given.device), (3, 9), 1, duplicates=how)
    assert x.indices.tolist() == [[0, 2, 7], [0, 1, 3], [0, 0, 0]]
    assert x.features.flatten().tolist() == features
    layer = SubmanifoldConv2d(1, 2, 9, dtype=dtype)
    fresh = SparseTensor(x.features, x.indices.clone(), (3, 9), 1)
    assert torch.equal(layer(x).features, layer(fresh).features)
    x.features.sum().backward()
    torch.testing.assert_close(given.grad.flatten(), torch.tensor(grad, dtype=dtype))


@on_cpu_and_cuda
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0, 7, 2], r"axis 0 of row 2 .* below spatial_shape\[0\] = 3, got 7 in \[0, 7, 2\]"),
        ([0, 1, -1], r"axis 1 of row 2 to be at least 0 .* = 9, got -1"),
        ([2, 1, 3], r"batch index of row 2 .* below batch_size = 2, got 2"),
        ([0, 1, 2**32 + 3], r"axis 1 of row 2 .* = 9, got 4294967299"),
    ],
)
def test_a_row_outside_the_grid_is_named(row, message):
    indices = make().indices.clone()
    indices[2] = torch.tensor(row)
    with pytest.raises(ValueError, match=message):
        make(indices)


@on_cpu_and_cuda
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"indices": CELLS.float()}, "int32 or int64"),
        ({"indices": CELLS.tolist()}, "indices to be a tensor"),
        ({"indices": CELLS[:, 1:]}, r"shape \[rows, 3\], a batch index"),
        ({"indices": CELLS[0]}, r"shape \[rows, 3\]"),
        ({"shape": ()}, "1 to 4 axes"),
        ({"shape": (3,) * 5}, "1 to 4 axes"),
        ({"shape": (3, 0)}, "spatial_shape to be from 1"),
        ({"shape": (3, 2**70)}, "spatial_shape"),
        ({"shape": (3, 9.5)}, "sequence of integers"),
        ({"shape": (2**30,) * 3}, r"fewer than 2\^63 cells"),
        ({"batch_size": -1}, "batch_size"),
        ({"duplicates": "last"}, "duplicates to be one of"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        make(**arguments)


@on_cpu_and_cuda
def test_features_need_a_row_for_each_cell():
    with pytest.raises(ValueError, match=r"shape \[4, channels\].*got shape \[3, 1\]"):
        SparseTensor(torch.ones(3, 1), make().indices, (3, 9), 2)
    with pytest.raises(ValueError, match=r"got shape \[4\]"):
        make().with_features(torch.ones(4))


@on_cpu_and_cuda
def test_int64_indices_give_the_same_result():
    layer = SubmanifoldConv2d(1, 3, 5)
    assert torch.equal(layer(make(CELLS)).features, layer(make(CELLS.int())).features)


@on_cpu_and_cuda
def test_a_grid_of_more_than_two_to_the_sixty_cells():
    near = random_tensor(shape=(8, 8, 8), batch_size=1, rows=100)
    shift = torch.tensor([1, *[2**20 - 8] * 3], dtype=torch.int32)
    far = SparseTensor(near.features, near.indices + shift, (2**20,) * 3, 2)
    layers = torch.nn.Sequential(SubmanifoldConv3d(4, 4, 3), Conv3d(4, 4, 3, 2, 1))
    expected, actual = layers(near), layers(far)
    assert torch.equal(actual.features, expected.features)
    assert torch.equal(actual.indices, expected.indices + (shift + 1) // 2)


@on_cpu_and_cuda
def test_lines_and_batch_entries_do_not_wrap_around():
    indices = torch.tensor([[0, 0, 8], [0, 1, 0], [0, 2, 8], [1, 0, 0], [1, 0, 8]])
    y = functional.submanifold_conv(make(indices), torch.ones(1, 1, 3, 3))
    assert y.features.flatten().tolist() == [0, 1, 2, 3, 4]


@pytest.fixture
def maps_built(monkeypatch):
    built, link = [], _C.sparse_link
    monkeypatch.setattr(_C, "sparse_link", lambda *each: built.append(link(*each)))
    return built


@on_cpu_and_cuda
def test_layers_share_maps(maps_built):
    x, weight = random_tensor(), torch.randn(4, 4, 3, 3, 3)
    fine = functional.submanifold_conv(functional.submanifold_conv(x, weight), weight)
    assert len(maps_built) == 1
    coarse = functional.conv(fine, weight, stride=2) + functional.conv(x, weight, stride=2)
    functional.submanifold_conv(functional.inverse_conv(coarse, x, weight, stride=2) + x, weight)
    assert len(maps_built) == 2
    functional.submanifold_conv(x, weight, dilation=2)
    assert len(maps_built) == 3


@on_cpu_and_cuda
@pytest.mark.parametrize("alias", ["itself", "data", "dlpack"])
@pytest.mark.parametrize("from_a_layer", [False, True])
def test_indices_changed_in_place_never_get_the_old_map(backend, alias, from_a_layer):
    unrecorded = alias != "itself" and backend in ("simt", "cuda")
    if unrecorded:
        skip_where_it_would_stop_the_card(backend)
    alias = {"itself": lambda t: t, "data": lambda t: t.data, "dlpack": torch.from_dlpack}[alias]
    x, layer = random_tensor(shape=(16, 16, 16)), SubmanifoldConv3d(4, 4, 3)
    if from_a_layer:
        x = Conv3d(4, 4, 2, 2)(x)
    before = layer(x).features
    alias(x.indices)[:, 1:] = x.indices[:, [3, 1, 2]]
    if unrecorded:
        with pytest.raises(RuntimeError, match="indices were overwritten"):
            layer(x)
        return
    fresh = SparseTensor(x.features, x.indices.clone(), x.spatial_shape, x.batch_size)
    assert torch.equal(layer(x).features, layer(fresh).features)
    assert relative_error(layer(x).features, before) > 0.1

    alias(x.indices)[7] = x.indices[3]
    with pytest.raises(ValueError, match="rows 3 and 7"):
        layer(x)


@on_cpu_and_cuda
def test_changing_indices_harms_neither_a_cached_map_nor_a_pending_backward():
    x, layer = random_tensor(), Conv3d(4, 4, 2, 2)
    y = layer(x)
    indices = y.indices.clone()
    (expected,) = torch.autograd.grad(y.features.sum(), layer.weight, retain_graph=True)
    y.indices.zero_()
    assert torch.equal(layer(x).indices, indices)
    x.indices.zero_()
    assert torch.equal(torch.autograd.grad(y.features.sum(), layer.weight)[0], expected)


@on_cpu_and_cuda
def test_a_sum_needs_the_same_cells_in_the_same_order():
    assert (make() + make(CELLS.int())).features.flatten().tolist() == [0, 2, 4, 6]
    with pytest.raises(ValueError, match="same indices in the same order"):
        make() + make(CELLS.flip(0))
    with pytest.raises(ValueError, match="same channels"):
        make() + make().with_features(torch.ones(4, 2))


@on_cpu_and_cuda
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_work_and_leave_the_maps_behind(clone):
    x, layer = random_tensor(), SubmanifoldConv3d(4, 4, 3)
    size = len(pickle.dumps(x))
    expected = layer(x).features
    assert len(pickle.dumps(x)) < 1.1 * size
    assert torch.equal(layer(clone(x)).features, expected)
