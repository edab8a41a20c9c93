import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from compat.spconv_adapter.support import afresh, on_a_line, run_script, scene, small_unet
from pumice.compat._spconv import pytorch as spconv
from pumice.sparse.functional import batch_norm
from sparse.devices import on_cpu_and_cuda
from sparse.rows_reference import lists_of, reduced, windows


def assert_dense_at_its_cells(y, dense):
    assert y.spatial_shape == list(dense.shape[2:])
    expected = dense.movedim(1, -1)[tuple(y.indices.long().T)]
    assert (y.features - expected).norm() <= 1e-5 * expected.norm()


@on_cpu_and_cuda
@pytest.mark.parametrize("algo", [None, *spconv.ConvAlgo])
def test_each_algorithm_equals_dense_convolution(algo):
    x = scene()
    down = spconv.SparseConv3d(3, 4, (3, 2, 3), (2, 1, 2), 1, (1, 2, 1), indice_key="k", algo=algo)
    y = down(x)
    geometry = {"stride": down.stride, "padding": down.padding, "dilation": down.dilation}
    weight, bias = down.weight.double().movedim(-1, 1), down.bias.double()
    assert_dense_at_its_cells(y, functional.conv3d(x.dense().double(), weight, bias, **geometry))

    up = spconv.SparseInverseConv3d(4, 2, (3, 2, 3), "k", algo=algo)
    z = up(y)
    weight, bias = up.weight.double().movedim(-1, 0), up.bias.double()
    dense = functional.conv_transpose3d(y.dense().double(), weight, bias, **geometry)
    assert torch.equal(z.indices, x.indices)
    assert_dense_at_its_cells(z, dense)


@on_cpu_and_cuda
def test_submanifold_layers_ignore_stride_and_padding():
    with pytest.warns(UserWarning, match="stride has no effect.*pumice.sparse.Conv3d"):
        x, layer = scene(), spconv.SubMConv3d(3, 4, 5, stride=2, padding=1)
    y = layer(x)
    assert y.indices is x.indices
    weight, bias = layer.weight.double().movedim(-1, 1), layer.bias.double()
    dense = functional.conv3d(x.dense().double(), weight, bias, padding=2)
    assert_dense_at_its_cells(y, dense)


@on_cpu_and_cuda
def test_average_pooling_multiplies_the_gradient_by_the_count():
    x = scene()
    _, table = windows(x.indices, x.spatial_shape, 2, (3,) * 3, (2,) * 3, (1,) * 3, (1,) * 3)
    with pytest.warns(UserWarning, match="pumice.sparse.AvgPool3d has the true gradient"):
        y = spconv.SparseAvgPool3d(3, 2, 1)(x).features
    torch.testing.assert_close(y, reduced(x.features, table, "mean"))
    grad = torch.randn_like(y)
    y.backward(grad)
    outputs, taps = (table >= 0).nonzero().T
    sent = (grad * (table >= 0).sum(1, keepdim=True))[outputs]
    expected = torch.zeros_like(x.features).index_add_(0, table[outputs, taps], sent)
    torch.testing.assert_close(x.features.grad, expected)


@on_cpu_and_cuda
def test_global_pools():
    x = scene()
    with pytest.warns(UserWarning, match="only the first channel.*pumice.sparse.GlobalAvgPool"):
        y = spconv.SparseGlobalAvgPool()(x)
    torch.testing.assert_close(y, reduced(x.features, lists_of(x.indices[:, 0], 2), "mean")[:, 0])
    assert spconv.SparseGlobalMaxPool()(on_a_line([-3.0, -1.0])).tolist() == [[-1]]


@on_cpu_and_cuda
def test_the_tensor():
    x = scene()
    x = spconv.SparseConvTensor(x.features, x.indices, np.array([7, 8, 9]), 2)
    assert (x.spatial_shape, x.spatial_size) == ([7, 8, 9], 504)
    assert type(x.spatial_shape[0]) is int
    with pytest.raises(ValueError, match="replace_feature"):
        x.features = x.features
    for twin in x.shadow_copy(), x.minus(), x + x, x.features + x:
        assert twin is not x
        assert twin.indices is x.indices
        assert twin.indice_dict is x.indice_dict
    assert torch.equal((x + x + x.minus()).features, x.features)
    assert torch.equal(spconv.SparseConvTensor.from_dense(x.dense(False)).dense(), x.dense())
    assert torch.equal(x.select_by_index(x.indices[:, 0] == 1).dense()[1], x.dense()[1])
    with pytest.raises(ValueError, match=r"shape \[150, channels\].* got \[7, 3\]"):
        x.replace_feature(x.features[:7]).dense()


@on_cpu_and_cuda
def test_outputs_carry_a_copy_of_the_keys_and_share_maps():
    x = scene()
    layer = spconv.SubMConv3d(3, 3, 3, indice_key="fine")
    y = layer(x)
    z = spconv.SparseMaxPool3d(2, indice_key="pool")(layer(y))
    assert [list(each.indice_dict) for each in (x, y, z)] == [[], ["fine"], ["fine", "pool"]]
    assert x.find_indice_pair("fine") is None
    assert y.find_indice_pair("fine")._map.links is z.find_indice_pair("fine")._map.links
    entry = z.find_indice_pair("pool")
    assert (entry.is_subm, entry.stride, entry.out_spatial_shape) == (False, [2] * 3, [3, 4, 4])
    assert torch.equal(entry.indices, x.indices)
    assert torch.equal(entry.out_indices, z.indices)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (spconv.SubMConv3d(3, 3, 3, indice_key="down"), "'down' is taken"),
        (spconv.SparseMaxPool3d(2, indice_key="coarse"), "'coarse' is taken"),
        (spconv.SubMConv3d(3, 3, 5, indice_key="coarse"), r"kernel_size to be \[3, 3, 3\]"),
        (spconv.SubMConv3d(3, 3, 3, dilation=2, indice_key="coarse"), "dilation to be"),
        (spconv.SubMConv3d(3, 3, 3, indice_key="fine"), r"spatial_shape to be \[7, 8, 9\]"),
        (spconv.SparseInverseConv3d(3, 3, 3, "down"), r"kernel_size to be \[2, 2, 2\]"),
        (spconv.SparseInverseConv3d(3, 3, 3, "coarse"), r"one of \['down'\], got 'coarse'"),
        (spconv.SparseInverseConv3d(3, 3, 2, "other"), r"one of \['down'\], got 'other'"),
        (spconv.SubMConv3d(3, 3, 2), "odd"),
        (spconv.SubMConv2d(3, 3, 3), "2 spatial axes"),
        (spconv.SubMConv3d(4, 3, 1), "4 channels, got 3"),
    ],
)
def test_a_layer_that_does_not_fit(layer, message):
    network = spconv.SparseSequential(
        spconv.SubMConv3d(3, 3, 3, indice_key="fine"),
        spconv.SparseConv3d(3, 3, 2, 2, indice_key="down"),
        spconv.SubMConv3d(3, 3, 3, indice_key="coarse"),
        spconv.SubMConv3d(3, 3, 1, indice_key="down"),
    )
    x = network(scene())
    with pytest.raises(ValueError, match=message):
        layer(x)


@pytest.mark.parametrize("option", [{"groups": 2}, {"padding": 1}, {"algo": 1}, {"stride": [1, 1]}])
def test_bad_options(option):
    with pytest.raises(ValueError, match=f"SparseConv3d: expected {next(iter(option))}"):
        spconv.SparseConv3d(4, 4, 1, **option)


@on_cpu_and_cuda
def test_sequential():
    network = spconv.SparseSequential(OrderedDict(conv=spconv.SubMConv3d(3, 2, 3)), relu=nn.ReLU())
    network.add(spconv.SparseBatchNorm(2))
    network.add(spconv.ToDense(), "dense")
    network.add(nn.Flatten())
    assert [name for name, _ in network.named_children()] == ["conv", "relu", "2", "dense", "4"]
    assert (len(network), network[0], network[-2]) == (5, network.conv, network.dense)
    assert list(map(spconv.modules.is_spconv_module, network)) == [True, False, True, True, False]
    x = scene()
    y = network.conv(x)
    expected = y.replace_feature(batch_norm(y.features.relu(), nn.BatchNorm1d(2)))
    assert torch.equal(network(x), expected.dense().flatten(1))
    spconv.assign_name_for_sparse_modules(nn.ModuleDict({"net": network}))
    assert network.conv._sparse_unique_name == "net.conv"


@on_cpu_and_cuda
def test_tables():
    x, layer = scene(), spconv.SubMConv3d(3, 3, 3)
    branches = spconv.ConcatTable().add(spconv.Identity()).add(layer).add(spconv.SparseReLU())
    parts = [x.features, layer(x).features, x.features.relu()]
    for table, expected in (
        (spconv.AddTable(), sum(parts)),
        (spconv.JoinTable(), torch.cat(parts, 1)),
    ):
        assert torch.equal(spconv.SparseSequential(branches, table)(x).features, expected)
        with pytest.raises(ValueError, match="expected tensors that agree"):
            table([x, scene(rows=1)])


@on_cpu_and_cuda
def test_sums_over_other_cells():
    x, other = spconv.SubMConv3d(3, 3, 3, indice_key="key")(scene()), scene(rows=40)
    total = spconv.tables.AddTableMisaligned()([other, x])
    assert torch.equal(total.dense(), x.dense() + other.dense())
    assert not total.indice_dict
    within = spconv.functional.sparse_add(x.select_by_index(torch.tensor([9, 2])), x)
    assert list(within.indice_dict) == ["key"]
    assert torch.equal(within.features[9], 2 * x.features[9])


@on_cpu_and_cuda
def test_only_a_recorded_voxel_count_is_a_buffer():
    assert not list(small_unet().buffers())
    layer = spconv.SparseConv3d(3, 3, 2, 2, record_voxel_count=True)
    layer.load_state_dict(spconv.SparseConv3d(3, 3, 2, 2).state_dict())
    counts = [len(layer(scene(rows)).features) for rows in (20, 150, 5)]
    assert layer.state_dict()["max_num_voxels_during_training"].tolist() == [max(counts)]


@on_cpu_and_cuda
def test_indices_scaled_in_place_and_lengthened_after_the_features():
    """As OpenPCDet's VoxelNeXt merges its levels."""
    x = spconv.SubMConv1d(1, 1, 3, indice_key="fine")(on_a_line([1.0, 2.0], cells=[1, 5]))
    coarse = spconv.SparseConv1d(1, 1, 2, 2, indice_key="down")(x)
    coarse.indices[:, 1:] *= 2
    x = x.replace_feature(torch.cat([x.features, coarse.features]))
    x.indices = torch.cat([x.indices, coarse.indices])
    layer = spconv.SubMConv1d(1, 1, 3)
    assert x.indices[:, 1].tolist() == [1, 5, 0, 4]
    assert torch.equal(layer(x).features, layer(afresh(x)).features)


@on_cpu_and_cuda
def test_a_tensor_rebuilt_as_trellis_does_keeps_its_map():
    layer = spconv.SubMConv3d(3, 3, 3, indice_key="res_16")
    x = layer(scene())
    parts = "features indices spatial_shape batch_size grid voxel_num indice_dict"
    y = spconv.SparseConvTensor(*(getattr(x, name) for name in parts.split()))
    y._features = 2 * x.features
    others = "benchmark benchmark_record thrust_allocator _timer force_algo int8_scale"
    for name in others.split():
        setattr(y, name, getattr(x, name))
    assert torch.equal(layer(y).features, layer(afresh(y)).features)
    assert y._sites() is x._sites()


@on_cpu_and_cuda
def test_a_keys_tables_are_those_of_its_pairs():
    x = spconv.SparseConv1d(1, 1, 2, 2, indice_key="key")(on_a_line([1.0] * 3, cells=[5, 0, 4]))
    key = x.indice_dict["key"]
    assert key.indice_pairs.tolist() == [[[1, 2, -1], [0, -1, -1]], [[0, 1, -1], [1, -1, -1]]]
    assert key.indice_pair_num.tolist() == [2, 1]
    assert key.pair_fwd.tolist() == [[1, 2], [-1, 0]]
    assert key.pair_bwd.tolist() == [[-1, 0, 1], [1, -1, -1]]


@pytest.mark.parametrize("name", ["indice_pairs", "pair_fwd"])
@torch.inference_mode()
def test_edited_pairs_are_refused(name):
    fine = spconv.SubMConv3d(3, 3, 3, indice_key="fine")
    x = fine(scene())
    y = spconv.SparseConv3d(3, 3, 2, 2, indice_key="down")(x)
    for key, layer, z in (
        ("fine", fine, x),
        ("down", spconv.SparseInverseConv3d(3, 3, 2, "down"), y),
    ):
        pairs = getattr(z.indice_dict[key], name)
        layer(z)
        assert torch.equal(getattr(copy.deepcopy(z.indice_dict[key]), name), pairs)
        pairs[0] = -1
        with pytest.raises(ValueError, match="changed in place"):
            layer(z)


def test_a_pointwise_layer_ignores_add_input():
    x, layer = scene(), spconv.SubMConv3d(3, 3, 1)
    with pytest.warns(UserWarning, match="add_input has no effect"):
        assert torch.equal(layer(x, x).features, layer(x).features)


@on_cpu_and_cuda
def test_a_hash_table_keeps_the_last_value_as_on_cuda():
    keys = torch.tensor([7, -2, 7])
    table = spconv.hash.HashTable(keys.device, torch.int64, torch.int64, 8)
    assert table.query(keys)[1].tolist() == [True] * 3
    table.insert(keys, torch.tensor([1, 2, 3]))
    table.insert(keys[1:2], torch.tensor([4]))
    values, is_absent = table.query(torch.tensor([-2, 9, 7]))
    assert (values.tolist(), is_absent.tolist()) == ([4, 0, 3], [False, True, False])
    with pytest.raises(ValueError, match=r"expected keys to be torch\.int64"):
        table.insert(keys.int())


def test_imported_as_frameworks_do():
    assert run_script("frameworks.py") == "done\n"
