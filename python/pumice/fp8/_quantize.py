"""From ordinary or scaled tensors to scaled ones."""

import torch
from torch import Tensor

from pumice.fp8 import _kernels
from pumice.fp8._kernels import STORAGE, Encoded, Format
from pumice.fp8._store import Store
from pumice.fp8._tensor import ScaledTensor


def encoded(x: Tensor) -> Encoded:
    if not isinstance(x, Tensor):
        raise TypeError(f"quantize: expected a tensor, got {type(x).__name__}")
    return x._encoded() if isinstance(x, ScaledTensor) else Encoded(x.resolve_neg())


def amax(x: Tensor, *, per_row: bool = False) -> Tensor:
    """The largest magnitude, in float32 of shape `()` or `[..., 1]`. NaN counts as the largest."""
    return _kernels.measure(encoded(x), per_row)


def quantize(
    x: Tensor,
    format: Format = "e4m3",
    *,
    per_row: bool = False,
    amax: Tensor | None = None,
    history: Tensor | None = None,
) -> ScaledTensor:
    """Scales `x` by a power of two and rounds it to nearest even, outside autograd.

    Finite values saturate. Infinity and NaN become NaN.

    Args:
        per_row: One scale for each run along the last dimension.
        amax: Gives the scale, in place of the measured amax.
        history: For delayed scaling: earlier amaxes in float32, zeros at first. Once it is full,
            its maximum gives the scale. The call records x's amax there, or empties it if that is
            not finite.
    """
    return _quantize(x, format, per_row, amax, history, None)


def quantize_with_transpose(
    x: Tensor,
    format: Format = "e4m3",
    *,
    amax: Tensor | None = None,
    history: Tensor | None = None,
) -> tuple[ScaledTensor, ScaledTensor]:
    """`quantize` of a matrix, and a contiguous copy of its transpose, in one pass."""
    _kernels.check_format("quantize", "format", format)
    if x.dim() != 2:
        raise ValueError(f"quantize_with_transpose: expected a matrix, got shape {list(x.shape)}")
    transposed = torch.empty(x.shape[::-1], dtype=STORAGE[format], device=x.device)
    result = _quantize(x, format, False, amax, history, transposed)
    statistics = result.scale.clone(), result.amax.clone()
    return result, ScaledTensor(transposed, *statistics, format, x.dtype)


def _quantize(
    x: Tensor,
    format: Format,
    per_row: bool,
    known_amax: Tensor | None,
    history: Tensor | None,
    transposed: Tensor | None,
) -> ScaledTensor:
    _kernels.check_format("quantize", "format", format)
    source = encoded(x)
    if history is not None and history.numel() == 0:
        raise ValueError("quantize: expected history to have at least one element, got none")
    if known_amax is not None:
        room = _kernels.new_statistic(source.values, per_row)
        if not isinstance(known_amax, Tensor) or known_amax.numel() != room.numel():
            raise ValueError(
                f"quantize: expected amax to be a tensor of {room.numel()} elements, "
                f"got {known_amax!r}"
            )
        known_amax = known_amax.detach().reshape(room.shape)
    parts = _kernels.cast(
        source,
        format,
        per_row=per_row,
        known_amax=known_amax,
        history=history,
        transposed=transposed,
    )
    if history is not None:
        _kernels.record(history, parts.amax)
    return ScaledTensor._wrap(Store(*parts, format), x.dtype)
