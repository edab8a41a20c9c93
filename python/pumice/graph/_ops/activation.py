"""Activations and softmax."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pumice.graph._ops.registry import FUSED, Kernel, Op, build, operator, plain

plain("Relu", torch.relu)
plain("Sigmoid", torch.sigmoid)
plain("Tanh", torch.tanh)
plain("HardSwish", functional.hardswish)
plain("Mish", functional.mish)
plain("Softsign", functional.softsign)
# Above 40, softplus(x) is x even in float64.
plain("Softplus", functools.partial(functional.softplus, threshold=40))

# Each with its default alpha.
WITH_ALPHA: dict[str, tuple[Kernel, float]] = {
    "Celu": (functional.celu, 1.0),
    "Elu": (functional.elu, 1.0),
    "LeakyRelu": (functional.leaky_relu, 0.01),
    "ThresholdedRelu": (lambda x, alpha: torch.where(x > alpha, x, 0), 1.0),
    "Swish": (lambda x, alpha: functional.silu(x) if alpha == 1 else x * (alpha * x).sigmoid(), 1),
}


@operator(*WITH_ALPHA)
@operator("Swish", domain=FUSED)
def with_alpha(op: Op) -> Kernel:
    function, default = WITH_ALPHA[op.node.op_type]
    alpha = op.get("alpha", default)
    return lambda x: function(x, alpha)


@operator("ConvRelu", "BatchNormalizationRelu", "AddRelu", domain=FUSED, folds=False)
def rectified(op: Op) -> Kernel:
    first = build(op.node.fused[0], op.target)
    return lambda *inputs: first(*inputs).relu_()


class _GeluByErfc(torch.autograd.Function):
    """In the negative tail, torch's CPU kernel for float32 errs by more than ONNX's tests allow."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return (x * -math.sqrt(0.5)).erfc_().mul_(0.5).mul_(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return torch.ops.aten.gelu_backward(grad, *ctx.saved_tensors)


def _exact_gelu(x: Tensor) -> Any:
    return _GeluByErfc.apply(x) if x.is_cpu and x.dtype == torch.float32 else functional.gelu(x)


@operator("Gelu", domain=FUSED)
def fused_gelu(op: Op) -> Kernel:
    return functools.partial(functional.gelu, approximate=op.choice("approximate", "none", "tanh"))


@operator("Gelu")
def gelu(op: Op) -> Kernel:
    return _exact_gelu if op.choice("approximate", "none", "tanh") == "none" else fused_gelu(op)


@operator("GeGLU", "SwiGLU")
def gated(op: Op) -> Kernel:
    if op.node.op_type == "GeGLU":
        gate = gelu(op)
    else:
        gate = functools.partial(WITH_ALPHA["Swish"][0], alpha=op.get("alpha", 1.0))
    return lambda a, b: gate(a) * b


@operator("Selu")
def selu(op: Op) -> Kernel:
    alpha, gamma = op.get("alpha", 1.6732631921768188), op.get("gamma", 1.0507010221481323)
    return lambda x: gamma * functional.elu(x, alpha)


@operator("HardSigmoid")
def hard_sigmoid(op: Op) -> Kernel:
    alpha, beta = op.get("alpha", 0.2), op.get("beta", 0.5)
    return lambda x: (alpha * x + beta).clamp(0, 1)


@operator("Shrink")
def shrink(op: Op) -> Kernel:
    bias, bound = op.get("bias", 0.0), op.get("lambd", 0.5)
    return lambda x: torch.where(x < -bound, x + bias, torch.where(x > bound, x - bias, 0)).to(x)


@operator("PRelu", weights=(1,))
def prelu(op: Op) -> Kernel:
    def run(x: Tensor, slope: Tensor) -> Tensor:
        if op.opset < 7 and slope.ndim == 1:
            slope = slope.reshape(-1, *[1] * (x.ndim - 2))
        return torch.where(x > 0, x, x * slope.to(x.dtype))

    return run


def _hardmax(x: Tensor, axis: int) -> Tensor:
    zeros = torch.zeros_like(x)
    return zeros.scatter(axis, x.argmax(axis, keepdim=True), 1) if x.numel() else zeros


def log_softmax(x: Tensor, axis: int) -> Tensor:
    """torch's rounds the logarithm of a probability near 1 to 0; ONNX asks for its digits."""
    logs = x.log_softmax(axis, dtype=torch.promote_types(x.dtype, torch.float32))
    if not logs.numel():
        return logs.to(x.dtype)
    with torch.no_grad():
        rounded, top = logs.max(axis, keepdim=True)
        others = logs.exp().scatter_(axis, top, 0).sum(axis, keepdim=True)
        correction = torch.where(others < 0.01, (-others).log1p() - rounded, 0)
    logs = logs.scatter_add(axis, top, correction)
    return logs if x.is_cuda and torch.is_autocast_enabled("cuda") else logs.to(x.dtype)


_ALONG_AXIS: dict[str, Kernel] = {
    "Softmax": torch.softmax,
    "LogSoftmax": log_softmax,
    "Hardmax": _hardmax,
}


@operator("Softmax", "LogSoftmax")
@operator("Hardmax", fixed=None)
def softmax(op: Op) -> Kernel:
    function = _ALONG_AXIS[op.node.op_type]
    if op.opset >= 13:
        axis = op.get("axis", -1)
        return lambda x: function(x, axis)
    # Before opset 13, all dimensions from `axis` on count as one.
    first = op.get("axis", 1)
    return lambda x: function(x.flatten(first), -1).reshape(x.shape)
