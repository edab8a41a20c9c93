"""A last hidden state whose products take our routes, for a head that is not the model's own.

TRL's trainers multiply it by the head's weight themselves, and again in their backward pass, where
no module of ours is running. Only the tensor itself reaches both places.
"""

from typing import Any

from torch import Tensor

from pumice._torch import call_without_overrides, map_instances, outside_compiler
from pumice.nn._prepare._conditions import has_kernels, is_eager, is_slow_in_torch
from pumice.nn._prepare._routes import route

# What these return is still a hidden state. Everything else returns ordinary tensors.
_REARRANGEMENTS = {"__getitem__", "view", "reshape", "flatten", "contiguous", "to"}
_PRODUCTS = {"mm", "matmul", "__matmul__", "linear"}
_COPIES = {"__reduce_ex__", "__deepcopy__", "__repr__"}


class HiddenState(Tensor):
    @classmethod
    @outside_compiler
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _PRODUCTS | _COPIES and is_eager():
            args = map_instances(cls, lambda each: each.as_subclass(Tensor), tuple(args))
            if (product := route(func, args, kwargs)) is not None:
                return product
        result = call_without_overrides(func, types, args, kwargs)
        if name in _REARRANGEMENTS and type(result) is Tensor and isinstance(args[0], cls):
            return result.as_subclass(cls)
        return result


def with_routed_hidden_state(output: Any) -> Any:
    hidden = getattr(output, "last_hidden_state", None)
    if hidden is not None and has_kernels(hidden) and is_slow_in_torch(hidden):
        output.last_hidden_state = hidden.as_subclass(HiddenState)
    return output
