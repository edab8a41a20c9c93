import pytest
import torch
from torch import nn

from compat.spconv_adapter.support import scene
from pumice import sparse
from pumice.compat._spconv import pytorch as spconv
from sparse.devices import on_cpu_and_cuda

LAYOUTS = {"KRSC": 0, "RSKC": -2, "RSCK": -1}
POINTWISE = ("2.weight", "3.weight")


def in_spconv():
    return spconv.SparseSequential(
        spconv.SubMConv3d(3, 4, (3, 1, 5)),
        nn.BatchNorm1d(4),
        spconv.SubMConv3d(4, 4, 1),
        spconv.SparseConv3d(4, 5, 1),
        spconv.SparseConv3d(5, 4, 3, 2, indice_key="down", record_voxel_count=True),
        spconv.SparseInverseConv3d(4, 4, 3, "down"),
        spconv.SparseConv3d(4, 4, 1, 2),
        spconv.SparseConvTranspose3d(4, 2, 3, 2, bias=False),
    )


def in_pumice():
    return nn.Sequential(
        sparse.SubmanifoldConv3d(3, 4, (3, 1, 5)),
        sparse.Pointwise(nn.BatchNorm1d(4), nn.Identity()),
        sparse.SubmanifoldConv3d(4, 4, 1),
        sparse.Conv3d(4, 5, 1),
        sparse.Conv3d(5, 4, 3, 2),
        sparse.InverseConv3d(4, 4, 3, 2),
        sparse.Conv3d(4, 4, 1, 2),
        sparse.ConvTranspose3d(4, 2, 3, 2, bias=False),
    )


def saved_as(layout, network):
    """What an older spconv saved for this function. A pointwise weight's memory never moved."""
    state = network.state_dict()
    for key, weight in state.items():
        if weight.ndim == 5:
            moved = weight.movedim(0, LAYOUTS[layout])
            state[key] = weight.view(moved.shape) if key in POINTWISE else moved
    return state


@on_cpu_and_cuda
@pytest.mark.parametrize("layout", LAYOUTS)
def test_converted_weights_give_the_same_outputs(layout):
    old, new, x = in_spconv(), in_pumice(), scene()
    old(scene())  # gives the norm some statistics
    state = saved_as(layout, old)
    new.load_state_dict(sparse.convert_spconv_state_dict(state, new, layout=layout))
    expected = old.eval()(x).dense()
    fine = new.eval()[:4](sparse.SparseTensor(x.features, x.indices, x.spatial_shape, 2))
    output = new[6:](new[5](new[4](fine), fine)).to_dense()
    assert (output - expected).norm() < 1e-5 * expected.norm()
    assert all(map(torch.equal, state.values(), saved_as(layout, old).values()))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_environment_names_an_older_layout(layout, monkeypatch):
    old, new = in_spconv(), in_spconv()
    monkeypatch.setenv("SPCONV_SAVED_WEIGHT_LAYOUT", layout)
    new.load_state_dict(saved_as(layout, old))
    assert all(map(torch.equal, old.parameters(), new.parameters()))


def test_a_checkpoint_that_does_not_fit():
    state, model = in_spconv().state_dict(), in_pumice()
    with pytest.raises(
        ValueError, match=r"0.weight to be of shape \[3, 1, 5, 3, 4\] in the layout"
    ):
        sparse.convert_spconv_state_dict(state, model, layout="RSCK")
    with pytest.raises(ValueError, match="layout to be one of"):
        sparse.convert_spconv_state_dict(state, model, layout="NCHW")
    state["head.bias"] = state.pop("1.bias")
    with pytest.raises(ValueError, match=r"lacks \['1.bias'\] and has \['head.bias'\]"):
        sparse.convert_spconv_state_dict(state, model)


def test_layers_that_no_weight_can_reconcile_are_named():
    with pytest.warns(UserWarning, match="pool may give other results"):
        sparse.convert_spconv_state_dict({}, nn.ModuleDict({"pool": sparse.MaxPool2d(2)}))
    state = spconv.SparseConvTranspose1d(2, 2, 3, dilation=2).state_dict()
    with pytest.warns(UserWarning, match="dilation"):
        sparse.convert_spconv_state_dict(state, sparse.ConvTranspose1d(2, 2, 3, dilation=2))
