"""CUDA's sites, tables, voxels and pools are the CPU's, around the sizes of blocks and tiles."""

import pytest
import torch

from pumice._C import Reduction
from pumice.sparse import _maps, _pool, _voxel
from pumice.sparse._sites import Sites, Spread
from pumice.sparse._window import Window
from sparse.devices import on_cuda, the_cpu
from sparse.rows_reference import DTYPES


def assert_as_on_the_cpu(function, *tensors):
    with the_cpu():
        expected = function(*(each.cpu() for each in tensors))
    for i, (ours, theirs) in enumerate(zip(function(*tensors), expected, strict=True)):
        assert (ours is None and theirs is None) or torch.equal(ours.cpu(), theirs), i


def cells(shape, rows):
    """In no order, and some in one cell."""
    return torch.stack([torch.randint(size, (rows,)) for size in (2, *shape)], 1)


def parts_of(sites):
    return [sites.indices, sites.keys, sites.order, torch.tensor(sites.duplicates, device="cpu")]


# On the executor, more than 12,288 keys give each block of the sort a second tile.
@on_cuda
@pytest.mark.parametrize("rows", [0, 1, 2, 33, 256, 257, 2048, 2049, 14_500])
def test_sites(rows):
    for shape in (100,), (300, 99), (2**31 - 1, 2**31 - 1):
        indices = cells(shape, rows)
        for given in indices, indices.int().T.contiguous().T[: rows // 8], indices.unique(dim=0):
            assert_as_on_the_cpu(lambda x, s=shape: parts_of(Sites.index(x, s, 2, True)), given)


WINDOWS = {
    "1d": ((900,), 513, Window.of("", 1, 5, 3, 4, 2)),
    "a shared factor": ((40, 41), 257, Window.of("", 2, (5, 3), (4, 6), (3, 0), (2, 4))),
    "3d": ((16, 16, 32), 2100, Window.of("", 3, 3, 2, 1)),
    "4d": ((4, 5, 3, 6), 255, Window.of("", 4, (3, 1, 3, 3), (1, 2, 3, 2), (1, 0, 2, 1))),
    "far apart": ((2**29,) * 2, 31, Window.of("", 2, 3, (1, 2), 2**20, 2**20)),
}


@on_cuda
@pytest.mark.parametrize("name", WINDOWS)
def test_every_kind_of_map(name):
    shape, rows, window = WINDOWS[name]

    def tables(indices):
        sites = Sites.index(indices, shape, 2, allow_duplicates=True)
        down = _maps.strided_map(sites, window)
        some = Sites.index(down.output.indices[::7].flip(0), down.output.spatial_shape, 2)
        maps = [
            _maps.submanifold_map(sites, window),
            down,
            _maps.transposed_map(some, window),
            _maps.inverse_map(some, sites, window),
        ]
        assert all((each.sources() >= 0).any() for each in maps)
        return [
            part
            for map in maps
            for part in (*parts_of(map.output), *map.route("pair_lists").tables, map.targets())
        ]

    assert_as_on_the_cpu(tables, cells(shape, rows))


@on_cuda
def test_as_many_taps_as_are_allowed():
    window = Window.of("", 2, (65536, 1))

    def table(indices):
        return [_maps.transposed_map(Sites.index(indices, (1, 1), 1), window, (3, 1)).sources()]

    assert_as_on_the_cpu(table, torch.zeros(1, 3, dtype=torch.int32))


@on_cuda
@pytest.mark.parametrize(("kernel", "rows"), [(1, 40), (3, 2100), (5, 300)])
def test_columns_are_sorted_by_their_rarest_taps(kernel, rows):
    sites = Sites.index(cells((9, 20, 20), rows), (9, 20, 20), 2, allow_duplicates=True)
    map = _maps.submanifold_map(sites, Window.of("", 3, kernel))
    (table,), (order,), *_ = map.route("pair_lists")
    taps, bits = len(table), min(len(table), 32)
    groups = torch.arange(taps) * bits // taps
    has = torch.stack([(table[groups == bit] >= 0).any(0) for bit in range(bits)])
    commonest_first = has[has.sum(1).argsort(descending=True, stable=True)]
    gray_digits = commonest_first.flip(0).cumsum(0).flip(0) % 2
    columns = (gray_digits << torch.arange(bits)[:, None]).sum(0).argsort(stable=True)
    route = map.route("implicit_gemm")
    assert torch.equal(route.tables[0], table[:, columns])
    assert torch.equal(route.orders[0], order[columns])


@on_cuda
@pytest.mark.parametrize("spread", [None, Spread(Window.of("", 2, 3), True, (62, 62))])
@pytest.mark.parametrize(
    "faults",
    [{700: [0, 1, 60], 300: [-1, 0, 0]}, {999: [2**32, -(2**31), 5]}, {5: 900, 400: 17, 800: 17}],
)
def test_the_same_row_is_refused_in_the_same_words(faults, spread):
    indices = cells((60, 60), 3000).unique(dim=0)[torch.randperm(1000)]
    for row, value in faults.items():
        indices[row] = indices[value] if isinstance(value, int) else torch.tensor(value)
    with the_cpu(), pytest.raises(ValueError, match=r"SparseTensor: .*row") as expected:
        Sites.index(indices.cpu(), (60, 60), 2)
    with pytest.raises(ValueError, match="SparseTensor") as actual:
        Sites.index(indices, (60, 60), 2, spread=spread)
    assert str(actual.value) == str(expected.value)


@on_cuda
@pytest.mark.parametrize("count", [1, 257, 4100])
@pytest.mark.parametrize("earliest", [None, 100])
def test_voxels(count, earliest):
    def voxels(points, batch):
        found = _voxel.find_voxels(
            "", points, [-2, -1.5, -2], [0.1, 0.3, 0.7], [2, 40, 10, 5], batch=batch,
            earliest=earliest,
        )  # fmt: skip
        return [found.indices, *found.points, found.voxel_of_point]

    assert_as_on_the_cpu(voxels, torch.randn(count, 3), torch.randint(2, (count,)))


@on_cuda
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", list(Reduction))
def test_pools_have_the_same_bits(dtype, reduction):
    def pools(indices, features):
        sites = Sites.index(indices, (9, 9), 3, allow_duplicates=True)
        map = _maps.strided_map(sites, Window.of("", 2, 3, 2, 1))
        features = features.detach().requires_grad_()
        outputs = [
            _pool.pool_windows("", features, map, reduction),
            _pool.pool_entries("", features, sites, reduction),
        ]
        return outputs + [torch.autograd.grad(y, features, y.detach())[0] for y in outputs]

    indices = cells((9, 9), 1100)
    for channels, offset in (3, 0), (8, 0), (8, 1):
        features = torch.randn(offset + 1100 * channels).to(dtype)
        assert_as_on_the_cpu(pools, indices, features[offset:].view(1100, channels))
