"""The logits of a forward pass that has labels. They are computed only if something reads them.

Beside its lazy values, such a tensor carries a formula: how it follows from the head's input and
weights. Scaling, capping and reshaping update the formula, and `F.cross_entropy` turns it into a
call of `linear_cross_entropy`. Any other operation drops it, and then the loss is torch's own.
"""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pumice._memory import empty
from pumice._op import autocast_dtype
from pumice._torch import map_instances, outside_compiler
from pumice.nn import functional
from pumice.nn._prepare._formula import Formula, Projection
from pumice.nn._prepare._lazy import LazyTensor

_ASK_FOR_GRADIENT = {"register_hook", "retain_grad", "grad", "backward"}
# These hook every output of a model, only to learn that the backward pass has begun.
_WRAPPERS = ("torch.distributed.", "deepspeed.")


class Operands:
    """What the logits are computed from. Only the logits refer to it, so it goes when they do."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, projection: Projection
    ) -> None:
        self.hidden, self.weight, self.bias = hidden.detach(), weight, bias
        self.projection = projection

    def compute(self) -> Tensor:
        with self.projection.autocast():
            return functional.linear(self.hidden, self.weight, self.bias)

    def close(self) -> None:
        """Ends the forward pass. A step may now change the weights, or FSDP may free them."""
        self.projection.close()
        self.weight = empty(self.weight).copy_(self.weight.detach())
        self.bias = None if self.bias is None else self.bias.detach().clone()


class Logits(LazyTensor):
    _formula: Formula | None = None

    def _open_formula(self) -> Formula | None:
        formula = self._formula
        is_open = formula is not None and formula.projection.is_open()
        return formula if is_open and not self.is_computed() else None

    def _may_copy_lazily(self) -> bool:
        return self._open_formula() is not None or super()._may_copy_lazily()

    def _watch(self) -> None:
        if self._formula is not None:
            self._formula.projection.is_watched = True

    @classmethod
    @outside_compiler
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _ASK_FOR_GRADIENT and not (name == "register_hook" and _is_wrappers(args[1])):
            map_instances(cls, cls._watch, (args, kwargs))
        logits = args[0] if args else None
        if not isinstance(logits, cls) or (formula := logits._open_formula()) is None:
            return super().__torch_function__(func, types, args, kwargs)
        if func is F.cross_entropy and (loss := formula.cross_entropy(*args, **kwargs)) is not None:
            return loss
        if name.endswith("_") and not name.endswith("__"):  # such as `detach_`
            formula.projection.close()
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls) and result is not logits:
            result._formula = formula.after(name, logits, args[1:], kwargs, result)
        return result


def _is_wrappers(hook: Any) -> bool:
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_WRAPPERS)


class _Project(torch.autograd.Function):
    """Gives the logits their place in the graph, for a loss that is made from them later."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, operands: Operands) -> Any:
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        shape = (*hidden.shape[:-1], len(weight))
        return Logits.of(operands.compute, shape, operands.projection.dtype, hidden.device)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if (grad := grads[0]) is None:
            return None, None, None, None
        hidden, weight = ctx.saved_tensors
        for_hidden, for_weight, for_bias, _ = ctx.needs_input_grad
        rows, inputs = grad.reshape(-1, len(weight)), hidden.reshape(-1, hidden.shape[-1])
        return (
            functional.linear(grad, weight.to(grad.dtype).t()) if for_hidden else None,
            functional.linear(rows.t(), inputs.to(grad.dtype).t()) if for_weight else None,
            rows.sum(0, dtype=torch.float32) if for_bias else None,
            None,
        )


def project(
    hidden: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, weakref.ref[Operands]]:
    """The logits, and their operands, which the caller must close when the forward pass ends."""
    hidden = hidden.clone()  # it is small, and the model's code is free to overwrite its own
    projection = Projection(autocast_dtype(hidden), hidden.device)
    operands = Operands(hidden, weight, bias, projection)
    logits = _Project.apply(hidden, weight, bias, operands)
    logits._formula = Formula(projection, hidden, weight, bias)
    return logits, weakref.ref(operands)
