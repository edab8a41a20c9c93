"""What the row-wise kernels ask of their tensors."""

from typing import overload

import torch
from torch import Tensor

from pumice._memory import FLOATING

_MOST_DIMENSIONS = 8


def check_floating(op: str, **tensors: Tensor | None) -> bool:
    """Refuses tensors that are not floating-point or not on the first one's device. Returns whether
    the kernels take them all. If not, as for float64, the operator's formula does."""
    first, taken = None, True
    for name, each in tensors.items():
        if each is None:
            continue
        first = each if first is None else first
        if not each.is_floating_point():
            raise TypeError(f"{op}: expected {name} to be floating-point, got {each.dtype}")
        if each.device != first.device:
            raise ValueError(f"{op}: expected {name} to be on {first.device}, got {each.device}")
        if each.dtype not in FLOATING or each.dim() > _MOST_DIMENSIONS:
            taken = False
    return taken


@overload
def as_rows(tensor: Tensor) -> Tensor: ...
@overload
def as_rows(tensor: None) -> None: ...
def as_rows(tensor: Tensor | None) -> Tensor | None:
    """The tensor itself if its last dimension is contiguous, and otherwise a copy."""
    if tensor is None or tensor.dim() == 0 or tensor.stride(-1) == 1:
        return tensor
    return tensor.contiguous()


def widened(tensor: Tensor) -> Tensor:
    """For formulas, which compute in float32 at least, as the kernels do."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
