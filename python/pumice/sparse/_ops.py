"""Allocates the kernels' results, and registers them as `torch.ops.pumice.sparse_conv*`.

A weight is [groups, outputs a group, taps, inputs a group], with any strides. Four arguments of
each operator are a `Route`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pumice import _C
from pumice._memory import empty

_ROUTE = "Tensor[] tables, Tensor?[] orders, bool mirrored, bool implicit, bool allow_tf32=False"
_LIBRARY = torch.library.Library("pumice", "FRAGMENT")


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *route: Any,
    run: bool = True,
    relu: bool = False,
) -> Tensor:
    """The operator has no `relu`, since no gradient knows of it."""
    output = empty(input, (route[0][0].shape[1], weight.shape[0] * weight.shape[1]))
    if run:
        bias = None if bias is None else _plain(bias)
        _C.sparse_conv(_plain(input), weight.resolve_neg(), bias, output, *_completed(*route), relu)
    return output


def _weight_gradient(
    input: Tensor, grad_output: Tensor, weight: Tensor, *route: Any, run: bool
) -> Tensor:
    # With the weight's strides, autograd can keep the result as `.grad` without a copy.
    grad_weight = torch.empty_like(weight)
    if run:
        _C.sparse_conv_weight_gradient(
            _plain(input), _plain(grad_output), grad_weight, *_completed(*route)
        )
    return grad_weight


def _bias_gradient(grad_output: Tensor, *, run: bool) -> Tensor:
    grad_bias = grad_output.new_empty(grad_output.shape[1])
    if run:
        _C.sparse_conv_bias_gradient(_plain(grad_output), grad_bias)
    return grad_bias


def _completed(
    tables: list[Tensor],
    orders: list[Tensor | None],
    mirrored: bool,
    implicit: bool,
    allow_tf32: bool = False,
) -> tuple[list[Tensor], list[Tensor | None], bool, bool, bool]:
    """The dispatcher leaves out an argument that has its default."""
    return tables, orders, mirrored, implicit, allow_tf32


def _plain(tensor: Tensor) -> Tensor:
    return tensor.resolve_neg().contiguous()


def _register(name: str, arguments: str, function: Callable[..., Tensor]) -> None:
    _LIBRARY.define(f"{name}({arguments}) -> Tensor")
    for key in "CPU", "CUDA":
        _LIBRARY.impl(name, partial(function, run=True), key)
    torch.library.register_fake(f"pumice::{name}", partial(function, run=False), lib=_LIBRARY)


_register("sparse_conv", f"Tensor input, Tensor weight, Tensor? bias, {_ROUTE}", convolve)
_register(
    "sparse_conv_weight_gradient",
    f"Tensor input, Tensor grad_output, Tensor weight, {_ROUTE}",
    _weight_gradient,
)
_register("sparse_conv_bias_gradient", "Tensor grad_output", _bias_gradient)
