"""Norms and clipping of gradients that may be scaled. None is decoded for a 2-norm, or rounded."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from pumice import _C
from pumice.fp8._tensor import ScaledTensor
from pumice.optim import _clipping

_ENCODINGS = {
    "e4m3": _C.GradientEncoding.e4m3,
    "e5m2": _C.GradientEncoding.e5m2,
    "float16": _C.GradientEncoding.plain,
}


class _ScaledOperand(NamedTuple):
    payload: Tensor
    encoding: _C.GradientEncoding
    scale: Tensor

    @property
    def device(self) -> torch.device:
        return self.payload.device


def operand(gradient: Tensor) -> Any:
    """The gradient as the optimizer engine takes it."""
    if not isinstance(gradient, ScaledTensor):
        return gradient
    values, format, scale = gradient._encoded()
    if format is None or scale is None:
        return values
    return _ScaledOperand(values, _ENCODINGS[format], scale)


def sum_squares(op: str, gradients: Sequence[Tensor]) -> Tensor:
    """One float64 for each tensor, scaled or not. All are on one device."""
    return _clipping.sum_squares(op, [operand(each) for each in gradients])


@_disable_dynamo
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`pumice.optim.clip_grad_norm_` for any gradients. Of a scaled one only the scale changes."""
    ordinary: list[Tensor] = []
    scaled: dict[torch.device, list[Tensor]] = {}
    for parameter in dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters):
        if isinstance(parameter.grad, ScaledTensor):
            scaled.setdefault(parameter.grad.device, []).append(parameter.grad)
        else:
            ordinary.append(parameter)

    # The norm of a vector of norms is that of all their elements, so such a vector stands in.
    for gradients in scaled.values():
        norms = _norms(gradients, float(norm_type))
        stand_in = torch.empty_like(norms)
        stand_in.grad = norms
        ordinary.append(stand_in)
    norm: Tensor = _clipping.clip_grad_norm_(
        ordinary, max_norm, norm_type, error_if_nonfinite, foreach
    )

    factor = torch.where(norm.isfinite(), _clipping.clip_factor(norm, float(max_norm)), 1.0)
    for device, gradients in scaled.items():
        torch._foreach_mul_(gradients, factor.to(device))
        torch.autograd.graph.increment_version(gradients)
    return norm


def _norms(gradients: list[Tensor], norm_type: float) -> Tensor:
    op = "clip_grad_norm_"
    if norm_type == 2:
        return sum_squares(op, gradients).sqrt().float()
    return torch.cat([_clipping._norms(op, [each.float()], norm_type) for each in gradients])
