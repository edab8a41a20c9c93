"""The kernels on plain tensors, with their outputs allocated. value = payload * scale."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pumice import _C
from pumice._tracing import refuse_tracing

Format = Literal["e4m3", "e5m2", "float16"]

STORAGE: dict[str, torch.dtype] = {
    "e4m3": torch.uint8,
    "e5m2": torch.uint8,
    "float16": torch.float16,
}
LARGEST: dict[str, float] = {"e4m3": 448.0, "e5m2": 57344.0, "float16": 65504.0}
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Encoded(NamedTuple):
    """A kernel's input: plain values, or a payload with its format and its one scale."""

    values: Tensor
    format: Format | None = None
    scale: Tensor | None = None


class Cast(NamedTuple):
    payload: Tensor
    scale: Tensor
    amax: Tensor


def check_format(op: str, argument: str, format: object) -> None:
    if not isinstance(format, str) or format not in STORAGE:
        raise ValueError(
            f"{op}: expected {argument} to be 'e4m3', 'e5m2' or 'float16', got {format!r}"
        )


def new_statistic(like: Tensor, per_row: bool) -> Tensor:
    """Room for a scale or an amax, in a shape that broadcasts against `like`."""
    shape = (*like.shape[:-1], 1) if per_row and like.dim() > 0 else ()
    return like.new_empty(shape, dtype=torch.float32)


def measure(source: Encoded, per_row: bool = False) -> Tensor:
    refuse_tracing("pumice.fp8")
    amax = new_statistic(source.values, per_row)
    if not amax.is_meta:
        _C.fp8_amax(*source, per_row, amax)
    return amax


def cast_into(
    source: Encoded,
    format: Format,
    *,
    per_row: bool = False,
    known_amax: Tensor | None = None,
    history: Tensor | None = None,
    amax: Tensor | None = None,
    scale: Tensor | None = None,
    payload: Tensor | None = None,
    transposed: Tensor | None = None,
    rounded: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Fills the outputs that are given, and returns the scale and the amax."""
    refuse_tracing("pumice.fp8")
    if scale is None:
        scale = new_statistic(source.values, per_row)
    given = known_amax is not None
    if amax is None:
        amax = new_statistic(source.values, per_row) if known_amax is None else known_amax
    elif known_amax is not None:
        amax.copy_(known_amax)
    if not scale.is_meta:
        _C.fp8_cast(
            *source, format, per_row, given, history, amax, scale, payload, transposed, rounded
        )
    return scale, amax


def cast(
    x: Tensor | Encoded,
    format: Format,
    *,
    per_row: bool = False,
    known_amax: Tensor | None = None,
    history: Tensor | None = None,
    payload: Tensor | None = None,
    scale: Tensor | None = None,
    transposed: Tensor | None = None,
) -> Cast:
    source = x if isinstance(x, Encoded) else Encoded(x)
    if payload is None:
        payload = source.values.new_empty(source.values.shape, dtype=STORAGE[format])
    scale, amax = cast_into(
        source,
        format,
        per_row=per_row,
        known_amax=known_amax,
        history=history,
        amax=new_statistic(source.values, per_row),
        scale=scale,
        payload=payload,
        transposed=transposed,
    )
    return Cast(payload, scale, amax)


def decode(
    payload: Tensor,
    scale: Tensor,
    format: Format,
    dtype: torch.dtype = torch.float32,
    out: Tensor | None = None,
) -> Tensor:
    """`scale` has one element, or one a row."""
    refuse_tracing("pumice.fp8")
    if out is None:
        out = payload.new_empty(payload.shape, dtype=dtype)
    if not out.is_meta:
        _C.fp8_sum(payload, format, False, scale, 1.0, out)
    return out


def decode_sum(
    payloads: Tensor,
    scales: Tensor,
    format: Format,
    factor: float = 1.0,
    dtype: torch.dtype = torch.float32,
    out: Tensor | None = None,
) -> Tensor:
    """Adds the decoded payloads[0], payloads[1], ... in float32, then multiplies by `factor`."""
    refuse_tracing("pumice.fp8")
    if out is None:
        out = payloads.new_empty(payloads.shape[1:], dtype=dtype)
    _C.fp8_sum(payloads, format, True, scales, factor, out)
    return out


def record(history: Tensor, amax: Tensor) -> None:
    refuse_tracing("pumice.fp8")
    if not history.is_meta:
        _C.fp8_record(history, amax)
