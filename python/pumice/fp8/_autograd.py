"""The linear layer's two passes: inputs and weights in E4M3, output gradients in E5M2."""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pumice._torch import is_in_backward, will_accumulate
from pumice.fp8 import _kernels
from pumice.fp8._kernels import STORAGE, Format
from pumice.fp8._products import Multiplier, Operand, room
from pumice.fp8._quantize import amax as amax_of
from pumice.fp8._store import Store
from pumice.fp8._tensor import ScaledTensor

# A longer sum goes on in ordinary memory. In float16 it would stop growing after 2,048 equal terms.
_MOST_ROUNDED_TERMS = 64


class Plan(NamedTuple):
    """One call's settings.

    Attributes:
        inputs_first: The weight is [in, out], as Hugging Face's Conv1D has it.
        trains_weight: The weight's gradient will be needed, and so the input is saved.
        rounds_weight: Whether the weight, like the other operands, is cast to FP8.
        grad_format: None for an ordinary gradient.
        calls: The input's amax and history in the layer's last forward passes, the newest first.
    """

    multiplier: Multiplier
    inputs_first: bool
    trains_weight: bool
    rounds_weight: bool
    grad_format: Format | None
    accumulation_format: Format
    input_history: Tensor | None
    grad_history: Tensor | None
    calls: deque[tuple[Tensor, Tensor]]


class LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
        multiplier, keep = plan.multiplier, plan.trains_weight
        history, is_repeated = plan.input_history, bool(plan.calls) and is_in_backward()
        if history is not None and is_repeated:
            history = _history_of_first_pass(x, plan)
        inputs = multiplier.cast(
            x, "e4m3", straight=True, transposed=keep, history=history, keep=keep
        )
        if history is not None and not is_repeated:
            plan.calls.appendleft((inputs.amax, history.clone()))
        saved = inputs.transposed[:2] if keep else (None, None)
        amax = None if plan.input_history is None else inputs.amax
        # The weight is cast again in the backward pass, which costs less than holding the copy.
        ctx.save_for_backward(weight, amax, *saved)
        ctx.plan = plan
        # Activation checkpointing hands back an alias, which has no .grad.
        ctx.leaf = weight if weight.is_leaf else None
        operand = _weight_operand(plan, weight, transposed=plan.inputs_first)
        return multiplier.multiply(inputs.straight, operand, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            # `once_differentiable` would let a gradient penalty leave out the last layer unnoticed.
            raise NotImplementedError(
                "fp8.Linear: create_graph=True is not supported; leave the layer out with skip="
            )
        plan: Plan = ctx.plan
        multiplier = plan.multiplier
        weight, input_amax, payload, scale = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad_x = grad_weight = None
        if needs_x or needs_weight:
            grads = multiplier.cast(
                grad, "e5m2", straight=needs_x, transposed=needs_weight, history=plan.grad_history
            )
            # Recording only now counts a recomputed forward pass once.
            if plan.input_history is not None and plan.grad_history is not None:
                _kernels.record(plan.input_history, input_amax)
                _kernels.record(plan.grad_history, grads.amax)
        if needs_x:
            operand = _weight_operand(plan, weight, transposed=not plan.inputs_first)
            grad_x = multiplier.multiply(grads.straight, operand)
            del operand
        if needs_weight:
            left, right = grads.transposed, Operand(payload, scale, "e4m3")
            if plan.inputs_first:
                left, right = right, left
            leaf = ctx.leaf if will_accumulate(ctx.next_functions[1][0]) else None
            grad_weight = _weight_gradient(left, right, weight.dtype, leaf, plan)
        return grad_x, grad_weight, grad.sum(0) if needs_bias else None, None


def _history_of_first_pass(x: Tensor, plan: Plan) -> Tensor:
    """Other backward passes may have added to the history since. The amax tells the calls apart."""
    amaxes, histories = map(torch.stack, zip(*plan.calls, strict=True))
    newest_match = (amaxes == amax_of(x)).int().argmax(0, keepdim=True)
    return histories.index_select(0, newest_match)[0]


def _weight_operand(plan: Plan, weight: Tensor, transposed: bool) -> Operand:
    if not plan.rounds_weight:
        values = weight.detach().clone().to(plan.multiplier.dtype)
        return Operand(None, values, "e4m3", values.t() if transposed else values)
    operands = plan.multiplier.cast(weight, "e4m3", straight=not transposed, transposed=transposed)
    return operands.transposed if transposed else operands.straight


def _weight_gradient(
    left: Operand, right: Operand, dtype: torch.dtype, leaf: Tensor | None, plan: Plan
) -> Tensor:
    wide, format = dtype == torch.float32, plan.grad_format
    if format is not None and leaf is not None:
        if leaf.grad is None:
            product = plan.multiplier.multiply(left, right, wide=wide)
            payload = room(product, product.shape, STORAGE[format])
            store = Store(
                *_kernels.cast(product, format, payload=payload), format, keeps_writes=True
            )
            return ScaledTensor._wrap(store, dtype)
        # Autograd adds this term to the stored sum, so only that sum is rounded.
        if isinstance(leaf.grad, ScaledTensor) and (store := leaf.grad._store).plain is None:
            if not store.cleared:
                leaf.grad.recast_(plan.accumulation_format)
            store.terms += 1
            store.awaits_term = store.terms <= _MOST_ROUNDED_TERMS
    return plan.multiplier.multiply(left, right, wide=wide)
