"""torch's `layer_norm` and `rms_norm`, and forms that first add a residual.

Tensors may be float32, bfloat16 or float16, each on its own. Arithmetic is float32, and the output
is rounded once, to the input's dtype. Under autocast the output has the dtype that torch's has.

With `memory_efficient`, the backward pass works from the output, which the next layer usually
keeps anyway, and the input can be freed. It divides by the weight, which must have no zeros.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pumice.nn import _autograd

__all__ = ["add_layer_norm", "add_rms_norm", "layer_norm", "rms_norm"]

_DEFAULT_RMS_EPS = torch.finfo(torch.float32).eps

# Whether torch's autocast on CUDA gives float32, by `centered`. On the CPU it leaves norms alone.
_WIDENED_BY_AUTOCAST = {
    centered: torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutocastCUDA")
    for centered, name in [(True, "aten::layer_norm"), (False, "aten::rms_norm")]
}


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    memory_efficient: bool = False,
) -> Tensor:
    """(input - mean) / sqrt(variance + eps) * weight + bias, over the trailing dimensions."""
    if _autograd.belongs_to_torch(input, weight):
        return torch.nn.functional.layer_norm(input, normalized_shape, weight, bias, eps)
    dtype = _dtype_on_cuda(input.dtype, True) if input.is_cuda else input.dtype
    output: Tensor = _autograd.normalize(
        input, None, normalized_shape, weight, bias, eps, True, dtype, memory_efficient
    )
    return output


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    memory_efficient: bool = False,
) -> Tensor:
    """input / sqrt(mean(input²) + eps) * weight. `eps` defaults to float32's machine epsilon."""
    eps = _DEFAULT_RMS_EPS if eps is None else eps
    if _autograd.belongs_to_torch(input, weight):
        return torch.nn.functional.rms_norm(input, list(normalized_shape), weight, eps)
    dtype = _dtype_on_cuda(input.dtype, False) if input.is_cuda else input.dtype
    output: Tensor = _autograd.normalize(
        input, None, normalized_shape, weight, None, eps, False, dtype, memory_efficient
    )
    return output


def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    memory_efficient: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns `input + residual` and its `layer_norm`, from one pass over memory."""
    return _add(input, residual, normalized_shape, weight, bias, eps, True, memory_efficient)


def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    memory_efficient: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns `input + residual` and its `rms_norm`, from one pass over memory."""
    eps = _DEFAULT_RMS_EPS if eps is None else eps
    return _add(input, residual, normalized_shape, weight, None, eps, False, memory_efficient)


def _add(
    input: Tensor,
    residual: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    centered: bool,
    memory_efficient: bool,
) -> tuple[Tensor, Tensor]:
    if _autograd.belongs_to_torch(input, weight) or _autograd.belongs_to_torch(residual, None):
        total = input + residual
        if centered:
            return total, layer_norm(total, shape, weight, bias, eps)
        return total, rms_norm(total, shape, weight, eps)
    dtype = torch.promote_types(input.dtype, residual.dtype)
    if input.is_cuda:
        dtype = _dtype_on_cuda(dtype, centered)
    total, output = _autograd.normalize(
        input, residual, shape, weight, bias, eps, centered, dtype, memory_efficient
    )
    return total, output


def _dtype_on_cuda(dtype: torch.dtype, centered: bool) -> torch.dtype:
    widened = _WIDENED_BY_AUTOCAST[centered] and torch.is_autocast_enabled("cuda")
    return torch.float32 if widened else dtype
