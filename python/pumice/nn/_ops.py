"""Allocates the kernels' results, and registers them as the operators `torch.ops.pumice.norm_*`.

`statistics` is float32: a row of means, for LayerNorm only, and then a row of 1 / sqrt(var + eps).
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pumice import _C

LIBRARY = torch.library.Library("pumice", "FRAGMENT")
LIBRARY.define(
    "norm_forward(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, int rank, "
    "float eps, bool centered, ScalarType dtype, bool memory_efficient, bool round_each_step, "
    "float weight_floor) -> (Tensor, Tensor, Tensor)"
)
LIBRARY.define(
    "norm_backward(Tensor grad_output, Tensor? grad_sum, Tensor saved, Tensor statistics, "
    "Tensor? weight, Tensor? bias, int rank, bool centered, bool from_output, float weight_floor, "
    "ScalarType? input_dtype, ScalarType? weight_dtype, ScalarType? bias_dtype) "
    "-> (Tensor, Tensor, Tensor)"
)

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def forward(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    rank: int,
    eps: float,
    centered: bool,
    dtype: torch.dtype,
    _memory_efficient: bool,
    round_each_step: bool,
    _weight_floor: float,
    run: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The output, sum and statistics of contiguous tensors, over their last `rank` dimensions."""
    width = math.prod(input.shape[-rank:])
    output = torch.empty_like(input, dtype=dtype)
    total = None
    if residual is not None:
        total = torch.empty_like(input, dtype=torch.promote_types(input.dtype, residual.dtype))
    rows = input.numel() // width if width else 0
    statistics = input.new_empty((1 + centered, rows), dtype=torch.float32)
    if run:
        _C.norm_forward(
            input, residual, weight, bias, output, total, statistics,
            width, eps, centered, round_each_step,
        )  # fmt: skip
    return output, total, statistics


def backward(
    grad_output: Tensor,
    grad_sum: Tensor | None,
    saved: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rank: int,
    centered: bool,
    from_output: bool,
    weight_floor: float,
    input_dtype: torch.dtype | None,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
    run: bool = True,
) -> Gradients:
    """The gradients of the input, weight and bias: each in its dtype, or None if that is None."""
    shape = saved.shape[-rank:]
    grad_input = None if input_dtype is None else torch.empty_like(saved, dtype=input_dtype)
    grad_weight = None if weight_dtype is None else saved.new_empty(shape, dtype=weight_dtype)
    grad_bias = None if bias_dtype is None else saved.new_empty(shape, dtype=bias_dtype)
    if run:
        _C.norm_backward(
            grad_output, grad_sum, saved, statistics, weight, bias,
            grad_input, grad_weight, grad_bias,
            math.prod(shape), centered, from_output, weight_floor,
        )  # fmt: skip
    return grad_input, grad_weight, grad_bias


def contiguous(arguments: Sequence[Any]) -> list[Any]:
    return [each.contiguous() if isinstance(each, Tensor) else each for each in arguments]


def _as_operator(function: Callable[..., Sequence[Tensor | None]], run: bool) -> Callable[..., Any]:
    def operator(*arguments: Any) -> tuple[Tensor, ...]:
        results = function(*contiguous(arguments), run=run)
        # An operator cannot return None, so an empty tensor stands in.
        return tuple(arguments[0].new_empty(0) if each is None else each for each in results)

    return operator


def _register(name: str, function: Callable[..., Sequence[Tensor | None]]) -> None:
    for key in "CPU", "CUDA":
        LIBRARY.impl(name, _as_operator(function, run=True), key)
    torch.library.register_fake(f"pumice::{name}", _as_operator(function, run=False), lib=LIBRARY)


_register("norm_forward", forward)
_register("norm_backward", backward)
