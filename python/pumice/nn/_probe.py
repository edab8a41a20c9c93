"""Runs a module's own code on small tensors, and records what it does with them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pumice.nn._probe_code import depends_only_on_arguments


@dataclass(frozen=True, eq=False)
class Call:
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (*self.args, *self.kwargs.values()) if isinstance(each, Tensor)]


class Recorder(TorchFunctionMode):
    """Lists every use of a tensor. Code that branches on a shape or a value must first read it,
    which is listed too, as `shape`, `size`, `item` or `__bool__`."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        self.calls.append(Call(name, tuple(args), kwargs or {}, result))
        return result


class StandIn:
    """A module's `self` that has its methods and only the given attributes, and takes no others.

    So what runs on it cannot depend on `training` or on a setting, and leaves nothing behind.
    """

    def __init__(self, module: torch.nn.Module, /, **attributes: Any) -> None:
        vars(self).update(attributes, _stands_for=module)

    def __getattr__(self, name: str) -> Any:
        method = getattr(type(self._stands_for), name, None)
        if not isinstance(method, FunctionType) or name in vars(self._stands_for):
            raise AttributeError(name)
        if not depends_only_on_arguments(method):
            raise NotImplementedError(name)
        return MethodType(method, self)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(name)


@contextmanager
def probing() -> Iterator[None]:
    """The same conditions wherever the caller is, and no trace in its random numbers."""
    with (
        torch.device("cpu"),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        torch.default_generator.manual_seed(0)
        yield


def draw(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.float32, requires_grad=True)


def agree(actual: list[Tensor], expected: list[Tensor], inputs: list[Tensor]) -> bool:
    """Whether two float32 computations from `inputs` have the same results and gradients."""
    if [(each.shape, each.dtype) for each in actual] != [(e.shape, e.dtype) for e in expected]:
        return False
    grads = [torch.randn_like(each) for each in expected]
    found, wanted = (
        (*outputs, *torch.autograd.grad(outputs, inputs, grads)) for outputs in (actual, expected)
    )
    return all(torch.allclose(a, b, 1e-4, 1e-5) for a, b in zip(found, wanted, strict=True))
