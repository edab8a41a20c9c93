"""How logits follow from a head's input and weights, and their cross-entropy from that alone."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pumice._torch import saved_tensor_hooks
from pumice.nn import functional

_RESHAPES = {"view", "reshape", "flatten"}
_CASTS = {"float", "to", "type_as", "contiguous", "clone"}


class Projection:
    """What all the formulas that stem from one call of the head have in common."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.is_watched = False  # whether someone wants the gradient of the logits themselves
        self._conditions: Any = _conditions()

    def autocast(self) -> torch.autocast:
        """The head's precision, wherever its product is finally computed."""
        is_narrow = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if is_narrow else None, is_narrow)

    def is_open(self) -> bool:
        """Whether the formulas may be used here and now."""
        return bool(self._conditions == _conditions())

    def close(self) -> None:
        self._conditions = None


def _conditions() -> Any:
    """Under `no_grad` a formula would restore a gradient that the code has cut off, and a
    checkpoint that began after the head would be recomputed without the formula."""
    return torch.is_grad_enabled(), saved_tensor_hooks()


@dataclass(frozen=True, eq=False)
class Formula:
    """`scale * z`, or `scale * tanh(inner_scale * z)`, with `z = linear(hidden, weight, bias)`."""

    projection: Projection
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    inner_scale: float | None = None

    def after(
        self, name: str, logits: Tensor, args: Any, kwargs: Any, result: Tensor
    ) -> "Formula | None":
        """The formula of `result`, which is `name(logits, *args, **kwargs)`, if it has one."""
        if result.shape[-1:] != logits.shape[-1:] or result.dtype not in (
            logits.dtype,
            torch.float,
        ):
            return None
        shape = (*result.shape[:-1], self.hidden.shape[-1])
        if name in _CASTS:
            return self
        if name in _RESHAPES:
            return replace(self, hidden=self.hidden.reshape(shape))
        if kwargs:
            return None
        operand = args[0] if len(args) == 1 else None
        if name == "__getitem__":
            index = operand if isinstance(operand, tuple) else (operand,)
            if all(each is ... or isinstance(each, slice) for each in index):
                hidden = self.hidden[index]
                return replace(self, hidden=hidden) if hidden.shape == shape else None
        if name in ("mul", "div") and isinstance(operand, int | float) and 0 < operand < torch.inf:
            return replace(self, scale=self.scale * (operand if name == "mul" else 1 / operand))
        if name == "tanh" and self.inner_scale is None:
            return replace(self, scale=1.0, inner_scale=self.scale)
        is_linear = self.scale == 1 and self.inner_scale is None
        if name == "add" and isinstance(operand, Tensor) and is_linear:
            bias = operand.flatten()  # any other tensor would have made the result a real one
            return replace(self, bias=bias.clone() if self.bias is None else self.bias + bias)
        return None

    def evaluate(self) -> Tensor:
        with self.projection.autocast():
            z = functional.linear(self.hidden, self.weight, self.bias).float()
        return self.scale * (z if self.inner_scale is None else torch.tanh(self.inner_scale * z))

    def cross_entropy(
        self,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        **options: Any,
    ) -> Tensor | None:
        """`F.cross_entropy` of `input`, whose formula this is, or None if it must be torch's."""
        if (
            any(each is not None for each in (weight, size_average, reduce))
            or input.dim() != 2
            or type(target) is not Tensor
            or (target.dtype, target.device) != (torch.int64, input.device)
            or target.shape != input.shape[:1]
        ):
            return None
        scale, cap = self.scale, None
        if self.inner_scale is not None:
            scale, cap = self.scale * self.inner_scale, self.scale
        with self.projection.autocast():
            loss = functional.linear_cross_entropy(
                self.hidden,
                self.weight,
                target,
                linear_bias=self.bias,
                logit_scale=scale,
                soft_cap=cap,
                **options,
            )
        unfused = functools.partial(F.cross_entropy, target=target, **options)
        joined: Tensor = _Loss.apply(loss, input, self, unfused)
        return joined if torch.is_autocast_enabled(input.device.type) else joined.to(input.dtype)


class _Loss(torch.autograd.Function):
    """Sends the gradient to the fused loss, or through the logits if someone is watching them."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, logits: Tensor, formula: Formula, unfused: Callable[..., Tensor]
    ) -> Tensor:
        ctx.save_for_backward(formula.hidden, formula.weight, formula.bias)
        ctx.projection, ctx.scales = formula.projection, (formula.scale, formula.inner_scale)
        ctx.unfused = unfused
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if not ctx.projection.is_watched:
            return grads[0], None, None, None
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            logits = Formula(ctx.projection, *ctx.saved_tensors, *ctx.scales).evaluate()
            loss = ctx.unfused(logits)
        (grad,) = torch.autograd.grad(loss, logits, grads, create_graph=create_graph)
        return None, grad, None, None
