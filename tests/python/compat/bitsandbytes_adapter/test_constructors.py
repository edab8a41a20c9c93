import copy
import pickle
from types import SimpleNamespace

import pytest
import torch

from compat.bitsandbytes_adapter.support import assert_same, step_with
from pumice.compat._bitsandbytes import optim

CLASSES = [name for name in optim.__all__ if name != "GlobalOptimManager"]
ADAM = (1e-3, (0.9, 0.999), 1e-8, 0, False, 32, None, 4096)
LARS = (0.1, 0.9, 0, 0, False, 32, None, 4096)
LAMB = (1e-3, True, (0.9, 0.999), 1e-8, 0, False, True, 32, None, 4096)


def build(name, weights, **options):
    needed = {"lr": 0.1, "momentum": 0.9} if "SGD" in name or "LARS" in name else {}
    return getattr(optim, name)(weights, **needed | options)


@pytest.mark.parametrize("name", CLASSES)
def test_each_class_is_what_its_name_says_and_survives_copying(name):
    weight, gradients = torch.ones(4096), torch.randn(2, 4096)
    optimizer = build(name, [weight])
    step_with(optimizer, gradients[0])
    if name != "PytorchLARS":
        dtype = torch.uint8 if "8bit" in name else torch.float32
        assert optimizer.state[weight]["state1"].dtype == dtype
        assert optimizer.is_paged == name.startswith("Paged")
    assert "bitsandbytes" in str(type(optimizer))
    copies = [copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    step_with(optimizer, gradients[1])
    assert (weight != 1).any()
    for other in copies:
        step_with(other, gradients[1])
        assert torch.equal(other.param_groups[0]["params"][0], weight)
        assert_same(other.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("Adam", (*ADAM, True), {"is_paged": True, "percentile_clipping": 100}),
        ("Adam", (*ADAM, 5), {"is_paged": False, "percentile_clipping": 5}),
        ("Adam", (*ADAM, 1, False, True), {"is_paged": True, "block_wise": False}),
        ("LARS", (*LARS, 0.5), {"max_unorm": 0.5, "percentile_clipping": 100}),
        ("LARS", (*LARS, 5, 0.5), {"max_unorm": 0.5, "percentile_clipping": 5}),
        ("LAMB", (*LAMB, 2.0), {"max_unorm": 2.0, "percentile_clipping": 100}),
        ("LAMB", (*LAMB, 5, True), {"max_unorm": 1.0, "percentile_clipping": 5}),
    ],
)
def test_old_and_new_positional_orders(name, arguments, expected):
    optimizer = getattr(optim, name)([torch.ones(1)], *arguments)
    found = vars(optimizer.args) | {"is_paged": optimizer.is_paged}
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("name", "arguments"), [("Adam", (*ADAM, 1)), ("LARS", (*LARS, 5)), ("Adam", (*ADAM, 0.5))]
)
def test_an_unclear_order_is_refused(name, arguments):
    with pytest.raises(TypeError, match="pass them by keyword"):
        getattr(optim, name)([torch.ones(1)], *arguments)


@pytest.mark.parametrize(
    ("name", "options", "error", "word"),
    [
        ("Adam", {"lr": -1}, ValueError, "lr"),
        ("Adam", {"eps": -1}, ValueError, "eps"),
        ("Lion", {"weight_decay": -1}, ValueError, "weight_decay"),
        ("Adam", {"betas": (0.9, 1)}, ValueError, "betas"),
        ("AdEMAMix", {"betas": (0.9, 0.99)}, ValueError, "3 numbers"),
        ("Adam", {"optim_bits": 4}, ValueError, "optim_bits"),
        ("Adam", {"percentile_clipping": 101}, ValueError, "percentile_clipping"),
        ("Adam", {"block_wise": 256}, ValueError, "block_wise"),
        ("LAMB", {"max_unorm": -1}, ValueError, "max_unorm"),
        ("Adagrad", {"lr_decay": 0.1}, ValueError, "lr_decay"),
        ("Adagrad8bit", {"initial_accumulator_value": 1}, ValueError, "initial_accumulator_value"),
        ("SGD8bit", {"momentum": 0}, NotImplementedError, "momentum"),
        ("LARS", {"momentum": 0}, NotImplementedError, "momentum"),
        ("RMSprop", {"alpha": 0}, NotImplementedError, "alpha"),
        ("RMSprop8bit", {"centered": True}, NotImplementedError, "centered"),
    ],
)
def test_bad_arguments_are_refused_by_name(name, options, error, word):
    with pytest.raises(error, match=f"{name}: .*{word}"):
        build(name, [torch.ones(1)], **options)


@pytest.mark.parametrize("setting", [{"lr": -1}, {"betas": (1, 0)}])
def test_a_bad_group_is_not_added(setting):
    optimizer = optim.RMSprop([torch.ones(1)])
    with pytest.raises(ValueError, match=next(iter(setting))):
        optimizer.add_param_group({"params": [torch.ones(1)], **setting})
    assert len(optimizer.param_groups) == 1


def test_args_replaces_the_storage_settings():
    weight = torch.ones(10)
    optimizer = optim.Adam([weight], args=SimpleNamespace(optim_bits=8, min_8bit_size=10))
    step_with(optimizer, torch.ones(10))
    assert optimizer.state[weight]["state1"].dtype == torch.uint8


def test_betas_may_be_a_string():
    assert optim.Adam([torch.ones(1)], betas="(0.5, 0.75)").defaults["betas"] == [0.5, 0.75]
