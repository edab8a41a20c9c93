"""A tracer's graph either computes what the call does, or is refused."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import pumice.nn
import pumice.optim
from pumice import fp8, sparse

TRACERS = {
    "make_fx": lambda function, x: make_fx(function)(x),
    "pre_dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "jit": lambda function, x: torch.jit._get_trace_graph(function, (x,)),
}


def fp8_layer():
    return fp8.Linear(4, 4).requires_grad_(False)


def fp8_cast():
    return lambda x: fp8.quantize(x, "e4m3").float()


def fp8_decode():
    scaled = fp8.quantize(torch.ones(3, 4), "e4m3")
    return lambda x: x + scaled.float()


def sparse_to_dense():
    indices = torch.tensor([[0, 0], [0, 1], [0, 3]], dtype=torch.int32)
    return lambda x: sparse.SparseTensor(x, indices, (5,), 1).to_dense()


def sparse_conv():
    dense = torch.ones(1, 4, 3)
    cells, layer = sparse.SparseTensor.from_dense(dense), torch.randn(4, 4, 3)
    return lambda x: sparse.functional.conv(cells.with_features(x), layer).features


def voxels():
    return lambda x: sparse.devoxelize(x, torch.tensor([2, 0]))


def optimizer_step():
    weight = torch.zeros(3, 4)
    optimizer = pumice.optim.SGD([weight], lr=0.1)

    def step(x):
        weight.grad = x
        optimizer.step()
        return weight.clone()

    return step


@pytest.mark.filterwarnings("ignore:.*might cause the trace to be incorrect")
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize(
    "build",
    [fp8_layer, fp8_cast, fp8_decode, sparse_to_dense, sparse_conv, voxels, optimizer_step],
)
def test_kernels_that_a_tracer_cannot_see_are_refused(build, tracer):
    function, x = build(), torch.randn(3, 4)
    with pytest.raises(NotImplementedError, match="cannot be traced by make_fx"):
        TRACERS[tracer](lambda x: function(x), x)
    assert function(x).any()


@pytest.mark.parametrize("tracer", ["make_fx", "pre_dispatch"])
@pytest.mark.parametrize("norm", [pumice.nn.functional.layer_norm, pumice.nn.functional.rms_norm])
def test_a_traced_norm_follows_new_inputs(norm, tracer):
    traced = TRACERS[tracer](lambda x: norm(x, (4,)), torch.randn(3, 4))
    x = torch.randn(3, 4)
    assert torch.equal(traced(x), norm(x, (4,)))
