"""On CUDA a new map costs at most one wait for the device, and a reused one none."""

import pytest
import torch

from compat.spconv_adapter.support import afresh, on_a_line, results, scene, small_unet
from pumice.compat._spconv import pytorch as spconv
from sparse.devices import on_cuda
from sparse.waits import waits_of


@on_cuda
@pytest.mark.parametrize(
    "kind", ["SubMConv3d", "SparseConv3d", "SparseConvTranspose3d", "SparseMaxPool3d"]
)
def test_checking_the_indices_and_counting_the_output_share_a_wait(kind):
    layer = getattr(spconv, kind)(
        *([] if "Pool" in kind else [3, 2]), 3, 1 if "SubM" in kind else 2
    )
    x = scene(rows=30)
    assert [waits_of(results, layer, x)[0] for _ in range(2)] == [1, 0]


@on_cuda
def test_a_network_waits_once_a_level():
    network, x = small_unet(), scene(rows=30)
    assert [waits_of(results, network, x)[0] for _ in range(2)] == [3, 0]


@on_cuda
@pytest.mark.parametrize("stem", [1, 3])
def test_inference_mode_waits_no_more(stem):
    network = spconv.SparseSequential(spconv.SubMConv3d(3, 3, stem), small_unet())
    x, others = scene(rows=30), scene(rows=30).indices
    with torch.inference_mode():
        x = afresh(x)
        assert waits_of(lambda: network(x).dense())[0] == 3
        x.indices.copy_(others)
        y = network(x)
        y.indices[:, 0] = 1 - y.indices[:, 0]
        assert torch.equal(y.dense(), network(afresh(x)).dense().flip(0))


@on_cuda
def test_a_batch_size_on_the_device_is_read_once():
    x = scene(rows=30)
    count, x = waits_of(
        spconv.SparseConvTensor, x.features, x.indices, x.spatial_shape, x.indices[:, 0].max() + 1
    )
    assert (count, waits_of(small_unet(), x)[0]) == (1, 3)


@on_cuda
def test_a_key_serves_a_new_tensor_of_the_same_indices():
    layer = spconv.SubMConv3d(3, 3, 3, indice_key="same")
    y = layer(scene(rows=30))
    z = spconv.SparseConvTensor(
        y.features, y.indices, y.spatial_shape, 2, indice_dict=y.indice_dict
    )
    assert waits_of(layer, z)[0] == 0


@on_cuda
@pytest.mark.filterwarnings("ignore:.*rows lie in the cell")
def test_rows_in_one_cell_cost_no_more():
    network = torch.nn.Sequential(spconv.SubMConv1d(1, 1, 3), spconv.ToDense())
    x = on_a_line([1.0, 2.0, 3.0], cells=[2, 3, 2])
    assert waits_of(lambda: network(x).sum().backward())[0] == 1
