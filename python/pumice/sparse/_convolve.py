"""Convolution over a neighbour map, with autograd and autocast.

The input's gradient is the same convolution over the reverse route, with the weight transposed. So
the two functions below are each other's derivatives, to any order.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pumice.sparse import _ops  # noqa: F401  (registers the operators)
from pumice.sparse._maps import Algorithm, NeighbourMap, Route, check_algorithm
from pumice.sparse._sites import is_on_device, outside_graph

_OP = "sparse_conv"
# So few taps have so few masks that most tiles of a sorted table hold just one.
_FEW_TAPS = 9


@outside_graph
def convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    map: NeighbourMap,
    groups: int = 1,
    algorithm: Algorithm | None = None,
    allow_tf32: bool = False,
) -> Tensor:
    """`weight` is [outputs, *kernel, inputs / groups], with any strides.

    `allow_tf32` allows it even where torch's setting for matmuls does not.
    """
    check_groups(_OP, groups, weight.shape[0])
    grouped = weight.flatten(1, -2).unflatten(0, (groups, -1))
    return convolve_groups(features, grouped, bias, map, algorithm, allow_tf32)


def convolve_groups(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    map: NeighbourMap,
    algorithm: Algorithm | None,
    allow_tf32: bool = False,
) -> Tensor:
    """`weight` is [groups, outputs a group, taps, inputs a group], with any strides."""
    _check(features, weight, bias, map, algorithm)
    device = features.device.type
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        features, weight = _autocast(features, dtype), _autocast(weight, dtype)
        bias = None if bias is None else _autocast(bias, dtype)
    on_device = is_on_device(features)
    tf32 = on_device and (allow_tf32 or torch.backends.cuda.matmul.fp32_precision == "tf32")
    if algorithm is None:
        # A CPU's tile of a few rows is as fast on gathered pairs, which need no zeros and no sort.
        algorithm = _device_default(weight, tf32) if on_device else "pair_lists"
    goes_back = features.requires_grad and torch.is_grad_enabled()
    plan = _Plan(map.route(algorithm), map.inverted().route(algorithm) if goes_back else None, tf32)
    output: Tensor = _Convolve.apply(features, weight, bias, plan)
    return output


def check_groups(op: str, groups: int, *channels: int) -> None:
    if not isinstance(groups, int) or groups < 1 or any(each % groups for each in channels):
        raise ValueError(
            f"{op}: expected groups to be a positive divisor of the channel counts "
            f"{list(channels)}, got {groups!r}"
        )


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if eligible else tensor


def _device_default(weight: Tensor, tf32: bool) -> Algorithm:
    """By what `pumice bench sparse --only multiplications` counts; docs/sparse-cuda.md says how."""
    _, outputs, taps, inputs = weight.shape
    if outputs == inputs == 1:
        return "pair_lists"  # A depthwise layer has no tiles, so a sort would gain nothing.
    exact = weight.dtype == torch.float32 and not tf32
    return "split_implicit_gemm" if exact and taps > _FEW_TAPS else "implicit_gemm"


def _check(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    map: NeighbourMap,
    algorithm: Algorithm | None,
) -> None:
    check_algorithm(_OP, algorithm)
    groups, outputs, _, inputs = weight.shape
    for name, tensor, shape in [
        ("features", features, [len(map.input), groups * inputs]),
        ("bias", bias, [groups * outputs]),
    ]:
        if tensor is not None and list(tensor.shape) != shape:
            raise ValueError(
                f"{_OP}: expected {name} to be of shape {shape}, got {list(tensor.shape)}"
            )
    # The dispatcher would send a meta weight to the fake kernel, which computes nothing.
    for name, tensor in ("features", features), ("weight", weight), ("bias", bias):
        if tensor is not None and tensor.device != map.input.keys.device:
            raise ValueError(
                f"{_OP}: expected {name} to be on {map.input.keys.device}, got {tensor.device}"
            )


@dataclass(frozen=True)
class _Plan:
    """The route to the output, and the one back if the features need a gradient."""

    route: Route
    reverse: Route | None
    tf32: bool

    def reversed(self) -> "_Plan":
        assert self.reverse is not None
        return _Plan(self.reverse, self.route, self.tf32)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, plan: _Plan) -> Any:
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        ctx.plan = plan
        return torch.ops.pumice.sparse_conv(input, weight, bias, *plan.route, plan.tf32)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        grad_input = grad_weight = grad_bias = None
        if ctx.needs_input_grad[1]:
            grad_weight = _WeightGradient.apply(input, grad_output, weight.detach(), ctx.plan)
        if ctx.needs_input_grad[0]:
            grad_input = _Convolve.apply(
                grad_output, weight.transpose(1, 3), None, ctx.plan.reversed()
            )
        if ctx.needs_input_grad[2] and torch.is_grad_enabled():
            grad_bias = grad_output.sum(0)
        elif ctx.needs_input_grad[2]:
            # torch's sum may depend on the thread count.
            grad_bias = torch.ops.pumice.sparse_conv_bias_gradient(grad_output)
        return grad_input, grad_weight, grad_bias, None


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, grad_output: Tensor, weight: Tensor, plan: _Plan) -> Any:
        ctx.save_for_backward(input, grad_output)
        ctx.plan = plan
        return torch.ops.pumice.sparse_conv_weight_gradient(
            input, grad_output, weight, *plan.route, plan.tf32
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, grad_output = ctx.saved_tensors
        for_input = for_output = None
        if ctx.needs_input_grad[0]:
            for_input = _Convolve.apply(
                grad_output, grad.transpose(1, 3), None, ctx.plan.reversed()
            )
        if ctx.needs_input_grad[1]:
            for_output = _Convolve.apply(input, grad, None, ctx.plan)
        return for_input, for_output, None, None
