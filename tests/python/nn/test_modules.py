import copy
import inspect
import pickle

import pytest
import torch

import pumice.nn
from nn.norm_reference import assert_accurate, assert_same_bits

CONSTRUCTIONS = [
    ("LayerNorm", (12,), {}),
    ("LayerNorm", ([3, 12], 0.1), {"bias": False}),
    ("LayerNorm", (12,), {"elementwise_affine": False}),
    ("RMSNorm", (12,), {}),
    ("RMSNorm", ([3, 12], 0.1, False), {}),
]


@pytest.mark.parametrize(("name", "arguments", "options"), CONSTRUCTIONS)
def test_a_module_takes_torchs_state_dict_and_survives_copying(name, arguments, options, device):
    theirs = getattr(torch.nn, name)(*arguments, **options, device=device)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    module = getattr(pumice.nn, name)(*arguments, **options, device=device, memory_efficient=True)
    module.load_state_dict(theirs.state_dict())
    x, residual = torch.randn(2, 5, 3, 12, device=device)
    assert_accurate([module(x)], [theirs.double()(x.double())])
    assert_same_bits(module(x, residual), [x + residual, module(x + residual)])
    for clone in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert clone.memory_efficient
        assert torch.equal(clone(x), module(x))


@pytest.mark.parametrize(
    "path", ["LayerNorm", "RMSNorm", "functional.layer_norm", "functional.rms_norm"]
)
def test_signatures_extend_torchs(path):
    def parameters(found):
        for name in path.split("."):
            found = getattr(found, name)
        return [(p.name, p.default) for p in inspect.signature(found).parameters.values()]

    assert parameters(pumice.nn) == [*parameters(torch.nn), ("memory_efficient", False)]
