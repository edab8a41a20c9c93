"""Normalization in torch's own operations, for derivatives that the kernels do not give:
those of the backward pass, forward-mode ones, and torch.func's transforms."""

import math

import torch
from torch import Tensor


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rank: int,
    eps: float,
    centered: bool,
    dtype: torch.dtype,
) -> Tensor:
    rows = x.flatten(-rank)
    x = _normalized(rows, statistics_of(rows, eps, centered), centered).reshape(x.shape)
    if weight is not None:
        x = x * weight
    return (x if bias is None else x + bias).to(dtype)


def statistics_of(rows: Tensor, eps: float, centered: bool) -> Tensor:
    """In float64, which holds the square of any float32."""
    rows = rows.double()
    means = [rows.mean(-1)] if centered else []
    deviations = rows - means[0][..., None] if centered else rows
    return torch.stack([*means, (deviations.square().mean(-1) + eps).rsqrt()])


def _normalized(rows: Tensor, statistics: Tensor, centered: bool) -> Tensor:
    deviations = rows.double() - statistics[0, ..., None] if centered else rows.double()
    return (deviations * statistics[-1, ..., None]).float()


def backward(
    grad_output: Tensor | None,
    grad_sum: Tensor | None,
    grad_statistics: Tensor | None,
    saved: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rank: int,
    centered: bool,
    from_output: bool,
    input_dtype: torch.dtype | None,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """It depends on the input through `saved` and `statistics`."""
    if grad_output is None and grad_statistics is None and grad_sum is not None:
        return None if input_dtype is None else grad_sum.to(input_dtype, copy=True), None, None
    shape = saved.shape[-rank:]
    width = math.prod(shape)
    flat = (statistics.shape[1], width)
    scale = saved.new_ones((), dtype=torch.float32) if weight is None else weight.float().flatten()
    rstd = statistics[-1, :, None].float()

    normal = saved.reshape(flat).float()
    if from_output:
        if bias is not None:
            normal = normal - bias.flatten()
        normal = normal / scale
    else:
        normal = _normalized(normal, statistics, centered)

    grad = torch.zeros_like(normal) if grad_output is None else grad_output.reshape(flat).float()
    g = grad * scale
    grad_input = g - normal * (g * normal).mean(1, keepdim=True)
    if centered:
        grad_input = grad_input - g.mean(1, keepdim=True)
    grad_input = grad_input * rstd
    if grad_statistics is not None:
        grad_input = grad_input - grad_statistics[-1, :, None] * rstd * rstd * normal / width
        if centered:
            grad_input = grad_input + grad_statistics[0, :, None] / width
    grad_input = grad_input.reshape(saved.shape)
    if grad_sum is not None:
        grad_input = grad_input + grad_sum
    return (
        None if input_dtype is None else grad_input.to(input_dtype),
        None if weight_dtype is None else (grad * normal).sum(0).reshape(shape).to(weight_dtype),
        None if bias_dtype is None else grad.sum(0).reshape(shape).to(bias_dtype),
    )
