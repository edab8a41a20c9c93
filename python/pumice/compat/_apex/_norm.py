"""What apex's norms share: three roundings, and an autocast that casts everything down."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pumice._op import belongs_to_torch
from pumice.nn._internal import normalize


def as_function_class(function: Callable[..., Tensor]) -> Any:
    """Megatron calls `apply` on apex's autograd functions, having inspected their `forward`."""
    members = {"apply": staticmethod(function), "forward": staticmethod(function)}
    return type(function.__name__, (), members)


def apex_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    shape: Sequence[int],
    eps: float,
    memory_efficient: bool,
    *,
    centered: bool,
    like_weight: bool = False,
) -> Tensor:
    """The output has the input's dtype, or with `like_weight` the weight's."""
    device = input.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        low = torch.get_autocast_dtype(device)
        input = input.to(low)
        weight = None if weight is None else weight.to(low)
        bias = None if bias is None else bias.to(low)
    dtype = weight.dtype if like_weight and weight is not None else input.dtype

    # apex hands these to torch too, on the CPU at least.
    if input.dtype == torch.float64 or belongs_to_torch(input, weight):
        if centered:
            return functional.layer_norm(input, shape, weight, bias, eps).to(dtype)
        return functional.rms_norm(input, list(shape), weight, eps).to(dtype)
    output: Tensor = normalize(
        input, None, shape, weight, bias, eps, centered, dtype, memory_efficient, True
    )
    return output
