"""Finds the modules that call torch's products or attention themselves, and gives them routes."""

import dis
import functools
import inspect
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from torch import nn

from pumice._swap import Change, Forward, original_class
from pumice.nn._prepare._routes import ROUTED_NAMES, run_routed

_TORCH_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.MultiheadAttention)


@dataclass(frozen=True)
class Routed(Change):
    def members(self, original: Any, forward: Forward) -> dict[str, Any]:
        def routed(*args: Any, **kwargs: Any) -> Any:
            return run_routed(forward, *args, **kwargs)

        return {"forward": routed}


def recognize_routed(module: nn.Module) -> Routed | None:
    return Routed() if _may_multiply(original_class(module)) else None


@functools.cache
def _may_multiply(kind: Any) -> bool:
    """Whether `forward`, or a method or helper that it names, names a product.

    This is only a hint. Routes are right anywhere, so either mistake costs nothing but time.
    """
    if kind.__module__.startswith("pumice."):
        return False
    if issubclass(kind, _TORCH_LAYERS):
        return True
    waiting, seen = [kind.forward], set()
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        if str(function.__module__).startswith("torch."):
            continue
        names = set(function.__code__.co_names)
        if names & ROUTED_NAMES or any(map(_is_matmul, dis.get_instructions(function))):
            return True
        if "get_interface" in names:  # `Attention` routes that function when it is in use
            names.discard("eager_attention_forward")
        for name in names:
            waiting += [vars(base)[name] for base in kind.__mro__ if name in vars(base)]
            helper = function.__globals__.get(name)
            if isinstance(helper, FunctionType) and helper.__module__ == function.__module__:
                waiting.append(helper)
    return False


def _is_matmul(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_MATRIX_MULTIPLY" or instruction.argrepr == "@"
