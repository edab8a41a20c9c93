"""A converted model still works with the tools and tensors that the original worked with."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from nn.norm_reference import assert_accurate
from pumice.nn import convert_norms


@pytest.fixture
def models():
    original = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.RMSNorm(8))
    converted = copy.deepcopy(original)
    assert convert_norms(converted) == ["0", "2"]
    return converted, original


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_nested_tensors(models, layout):
    x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)], layout=layout)
    with torch.no_grad():
        assert_accurate(*(model[0](x).unbind() for model in models))


def test_symbolic_tracing(models):
    x = torch.randn(3, 8)
    assert_accurate([torch.fx.symbolic_trace(models[0])(x)], [models[1](x)])


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_graph_needs_no_pumice(models, strict):
    x = torch.randn(3, 8)
    exported = torch.export.export(models[0], (x,), strict=strict)
    assert not any("pumice" in str(node.target) for node in exported.graph.nodes)
    assert_accurate([exported.module()(x)], [models[1](x)])


def test_sequence_parallelism(models):
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        norm = parallelize_module(models[0][0], init_device_mesh("cpu", (1,)), SequenceParallel())
        x = torch.randn(2, 3, 8)
        assert_accurate([norm(x).to_local()], [models[1][0](x)])
    finally:
        torch.distributed.destroy_process_group()


def test_checkpointing_may_recompute_under_a_dispatch_mode(models):
    x, grad, results = torch.randn(3, 8, requires_grad=True), torch.randn(3, 8), []
    for model in models:
        output = checkpoint(model, x, use_reentrant=False)
        with FlopCounterMode(display=False):
            output.backward(grad)
        results.append([x.grad])
        x.grad = None
    assert_accurate(*results)


def test_converting_again_can_switch_to_saving_memory(models):
    assert convert_norms(models[0], memory_efficient=True) == []
    assert models[0][0].memory_efficient
