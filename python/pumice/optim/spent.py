"""What `step_in_backward` leaves in `.grad` until `step()`: a tensor with a norm and no values.

With None there, code that clips or unscales gradients would find none and do nothing.
"""

import math
from typing import Any, NoReturn

import torch
from torch import Tensor

from pumice import _torch
from pumice._engine import formats
from pumice._engine.packed import norm_of_each
from pumice.optim import wrappers

aten = torch.ops.aten

SECOND_GRADIENT = (
    "step_in_backward: a weight that has already stepped got another gradient. Call step() after "
    "each backward pass, and use gradient_bits=8 instead to accumulate gradients. If a checkpoint "
    "shares this weight, pass it use_reentrant=False"
)


class SpentGradient(Tensor):
    # The float64 2-norm that the gradient had.
    magnitude: Tensor

    __torch_function__ = _torch.call_without_overrides

    @classmethod
    def of(cls, like: Tensor, dtype: torch.dtype, magnitude: Tensor) -> "SpentGradient":
        layout = torch.empty_strided(like.shape, like.stride(), dtype=dtype, device="meta")
        gradient: SpentGradient = _torch.make_wrapper(cls, layout, like.device)
        gradient.magnitude = magnitude
        return gradient

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"SpentGradient(shape={list(self.shape)}, norm={float(self.magnitude):.4g})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, kind = args[0] if args else None, func.overloadpacket
        if kind in (aten.detach, aten.alias):
            return cls.of(args[0], args[0].dtype, args[0].magnitude)
        if kind is aten.linalg_vector_norm:
            return _norm(*args, **(kwargs or {}))
        if kind is aten._foreach_norm:
            return norm_of_each(*args, **(kwargs or {}))
        # Trainer measures the norm by clipping it to infinity, which multiplies by one.
        if kind in (aten.mul_, aten._foreach_mul_) and wrappers.clipping_limit() == math.inf:
            return first if kind is aten.mul_ else None
        if kind in (aten.add_, aten.add) and _torch.is_in_backward():
            raise RuntimeError(SECOND_GRADIENT)
        refuse(str(func))


def refuse(use: str) -> NoReturn:
    raise RuntimeError(
        f"step_in_backward: {use} needs a gradient that the backward pass has already applied and "
        "freed. To clip, unscale, read or discard gradients, use gradient_bits=8 instead"
    )


@formats.gradient_operand.register
def _operand(_: SpentGradient) -> NoReturn:
    refuse("this optimizer")


def _norm(
    gradient: SpentGradient, ord: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    if ord != 2 or dim is not None or keepdim:
        refuse("any norm but the whole 2-norm")
    return gradient.magnitude.to(dtype or gradient.dtype, copy=True)
