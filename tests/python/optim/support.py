"""What the optimizers' tests share: cases, repeatable data, and comparisons."""

import contextlib
import copy
import io

import pytest
import torch

import pumice.optim
from optim import reference
from pumice import _C

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# The first keeps 8-bit state, and ends in part of a tile. The second keeps 32-bit state.
SHAPES = [(17, 243), (37,)]


class Case:
    """An optimizer's name and settings."""

    def __init__(self, name, **settings):
        self.name = name
        self.settings = {"lr": 10.0 if name == "LARS" else 0.01, **settings}
        self.label = "-".join([name, *settings])
        self.in_torch = hasattr(torch.optim, name)
        self.sums_norms = name in ("LAMB", "LARS")

    def __repr__(self):
        return self.label

    def build(self, parameters, **more):
        return getattr(pumice.optim, self.name)(parameters, **self.settings | more)

    def build_torch(self, parameters, **more):
        return getattr(torch.optim, self.name)(parameters, foreach=False, **self.settings | more)

    def expected(self, weight, gradients):
        return reference.run(self.name, weight, gradients, **self.settings)


CLASSES = [Case(name, **settings) for name, settings in reference.CASES.items()]
ADAMW = CLASSES[0]
TORCH_CLASSES = [case for case in CLASSES if case.in_torch]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=repr)


def draw(shape, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def weights(shapes=SHAPES, device="cpu", dtype=torch.float32):
    return [
        torch.nn.Parameter((0.1 * draw(shape, index)).to(device, dtype))
        for index, shape in enumerate(shapes)
    ]


def gradient(shape, step, index=0):
    return draw(shape, 1000 * (step + 1) + index)


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def set_gradients(parameters, step, scale=1):
    for index, parameter in enumerate(parameters):
        parameter.grad = (scale * gradient(parameter.shape, step, index)).to(parameter)


def train(optimizer, steps, first=0):
    for step in range(first, first + steps):
        set_gradients(parameters_of(optimizer), step)
        optimizer.step()
    return optimizer


def copies(parameters, device=None):
    return [torch.nn.Parameter(each.detach().to(device, copy=True)) for each in parameters]


def flat(tensors):
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else tensors
    return torch.cat([each.detach().cpu().double().flatten() for each in tensors])


def assert_same_change(actual, expected, start, tolerance=1e-4):
    """No element is off by more than a share of the typical change, so standing still fails."""
    actual, expected, start = flat(actual), flat(expected), flat(start)
    assert actual.shape == expected.shape
    if expected.numel():
        typical = (expected - start).square().mean().sqrt()
        assert typical > 0
        assert float((actual - expected).abs().max() / typical) <= tolerance


def change_error(actual, expected, start):
    """The error's norm over the change's."""
    return float((flat(actual) - flat(expected)).norm() / (flat(expected) - flat(start)).norm())


def snapshot(optimizer):
    """Copies of the weights and of the state."""
    return copies(parameters_of(optimizer)), copy.deepcopy(optimizer.state_dict()["state"])


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@contextlib.contextmanager
def refused(optimizer, cause):
    """The block raises a ValueError that names the optimizer and `cause`, and changes nothing."""

    def everything():
        # Some tests plant parameters whose values cannot be read.
        readable = [
            each
            for each in parameters_of(optimizer)
            if type(each) in (torch.nn.Parameter, torch.Tensor) and not each.is_meta
        ]
        saved = copy.deepcopy(optimizer.state_dict())
        return ([each.detach().clone() for each in readable], saved["state"]), repr(
            saved["param_groups"]
        )

    tensors, settings = everything()
    with pytest.raises(ValueError, match=f"^{type(optimizer).__name__}: .*{cause}"):
        yield
    tensors_after, settings_after = everything()
    assert_identical(tensors_after, tensors)
    assert settings_after == settings


def through_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@contextlib.contextmanager
def on_backend(name):
    previous = _C.cpu_backend()
    _C.set_cpu_backend(name)
    try:
        yield
    finally:
        _C.set_cpu_backend(previous)
