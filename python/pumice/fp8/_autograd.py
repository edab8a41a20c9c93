"""The linear layer's two passes: inputs and weights in E4M3, output gradients in E5M2."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pumice.fp8 import _kernels
from pumice.fp8._kernels import Format
from pumice.fp8._products import Multiplier, Operand
from pumice.fp8._store import Store
from pumice.fp8._tensor import ScaledTensor
from pumice.fp8._weight import ScaledGradient


class Plan(NamedTuple):
    """One call's settings.

    Attributes:
        inputs_first: The weight is [in, out], as Hugging Face's Conv1D has it.
        trains_weight: The weight's gradient will be needed, and so the input is saved.
        grad_format: None for an ordinary gradient.
    """

    multiplier: Multiplier
    inputs_first: bool
    trains_weight: bool
    grad_format: Format | None
    accumulation_format: Format
    input_history: Tensor | None
    grad_history: Tensor | None


class LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
        multiplier, keep = plan.multiplier, plan.trains_weight
        inputs = multiplier.cast(
            x, "e4m3", straight=True, transposed=keep, history=plan.input_history, keep=keep
        )
        saved = inputs.transposed[:2] if keep else (None, None)
        amax = None if plan.input_history is None else inputs.amax
        # The weight is cast again in the backward pass, which costs less than holding the copy.
        ctx.save_for_backward(weight, amax, *saved)
        ctx.plan = plan
        # Activation checkpointing hands back an alias, which has no .grad.
        ctx.leaf = weight if weight.is_leaf else None
        operand = _weight_operand(multiplier, weight, transposed=plan.inputs_first)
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
            # Recording only now lets a recomputed forward pass see what the first one saw.
            if plan.input_history is not None and plan.grad_history is not None:
                _kernels.record(plan.input_history, input_amax)
                _kernels.record(plan.grad_history, grads.amax)
        if needs_x:
            operand = _weight_operand(multiplier, weight, transposed=not plan.inputs_first)
            grad_x = multiplier.multiply(grads.straight, operand)
            del operand
        if needs_weight:
            left, right = grads.transposed, Operand(payload, scale, "e4m3")
            if plan.inputs_first:
                left, right = right, left
            grad_weight = _weight_gradient(left, right, weight.dtype, ctx.leaf, plan)
        return grad_x, grad_weight, grad.sum(0) if needs_bias else None, None


def _weight_operand(multiplier: Multiplier, weight: Tensor, transposed: bool) -> Operand:
    operands = multiplier.cast(
        weight, "e4m3", straight=not transposed, transposed=transposed, slot="weight"
    )
    return operands.transposed if transposed else operands.straight


def _weight_gradient(
    left: Operand, right: Operand, dtype: torch.dtype, leaf: Tensor | None, plan: Plan
) -> Tensor:
    wide, format = dtype == torch.float32, plan.grad_format
    if format is not None and leaf is not None:
        if leaf.grad is None:
            product = plan.multiplier.multiply(left, right, wide=wide, slot="weight")
            return ScaledGradient._wrap(Store.of(_kernels.cast(product, format), format), dtype)
        # Autograd adds this term to the stored sum, so only that sum is rounded.
        if isinstance(leaf.grad, ScaledTensor) and not leaf.grad._store.cleared:
            leaf.grad.recast_(plan.accumulation_format)
    return plan.multiplier.multiply(left, right, wide=wide)
