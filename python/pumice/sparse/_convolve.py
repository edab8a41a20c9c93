"""Convolution over a neighbour map, with autograd and autocast.

The input's gradient is the same convolution over the reverse route, with the weight transposed. So
the two functions below are each other's derivatives, to any order.
"""

from typing import Any

import torch
from torch import Tensor

from pumice.sparse import _ops  # noqa: F401  (registers the operators)
from pumice.sparse._maps import Algorithm, NeighbourMap, Route, check_algorithm
from pumice.sparse._sites import outside_graph

_OP = "sparse_conv"


@outside_graph
def convolve(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    map: NeighbourMap,
    groups: int = 1,
    algorithm: Algorithm | None = None,
) -> Tensor:
    """`weight` is [outputs, *kernel, inputs / groups], with any strides."""
    check_groups(_OP, groups, weight.shape[0])
    grouped = weight.flatten(1, -2).unflatten(0, (groups, -1))
    return convolve_groups(features, grouped, bias, map, algorithm)


def convolve_groups(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    map: NeighbourMap,
    algorithm: Algorithm | None,
) -> Tensor:
    """`weight` is [groups, outputs a group, taps, inputs a group], with any strides."""
    route, reverse = _routes(features, weight, bias, map, algorithm)
    device = features.device.type
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        features, weight = _autocast(features, dtype), _autocast(weight, dtype)
        bias = None if bias is None else _autocast(bias, dtype)
    output: Tensor = _Convolve.apply(features, weight, bias, route, reverse)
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


def _routes(
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    map: NeighbourMap,
    algorithm: Algorithm | None,
) -> tuple[Route, Route | None]:
    """The route to the output, and the one back if the features need a gradient."""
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
    # A CPU's tile of a few rows is as fast on gathered pairs, which need no zeros and no sort.
    algorithm = algorithm or "pair_lists"
    goes_back = features.requires_grad and torch.is_grad_enabled()
    return map.route(algorithm), map.inverted().route(algorithm) if goes_back else None


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        route: Route,
        reverse: Route | None,
    ) -> Any:
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None, weight)
        ctx.route, ctx.reverse = route, reverse
        return torch.ops.pumice.sparse_conv(input, weight, bias, *route)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        grad_input = grad_weight = grad_bias = None
        if ctx.needs_input_grad[1]:
            grad_weight = _WeightGradient.apply(
                input, grad_output, weight.detach(), ctx.route, ctx.reverse
            )
        if ctx.needs_input_grad[0]:
            grad_input = _Convolve.apply(
                grad_output, weight.transpose(1, 3), None, ctx.reverse, ctx.route
            )
        if ctx.needs_input_grad[2] and torch.is_grad_enabled():
            grad_bias = grad_output.sum(0)
        elif ctx.needs_input_grad[2]:
            # torch's sum may depend on the thread count.
            grad_bias = torch.ops.pumice.sparse_conv_bias_gradient(grad_output)
        return grad_input, grad_weight, grad_bias, None, None


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        grad_output: Tensor,
        weight: Tensor,
        route: Route,
        reverse: Route | None,
    ) -> Any:
        ctx.save_for_backward(input, grad_output)
        ctx.route, ctx.reverse = route, reverse
        return torch.ops.pumice.sparse_conv_weight_gradient(input, grad_output, weight, *route)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, grad_output = ctx.saved_tensors
        for_input = for_output = None
        if ctx.needs_input_grad[0]:
            for_input = _Convolve.apply(
                grad_output, grad.transpose(1, 3), None, ctx.reverse, ctx.route
            )
        if ctx.needs_input_grad[1]:
            for_output = _Convolve.apply(input, grad, None, ctx.route, ctx.reverse)
        return for_input, for_output, None, None, None
