"""Matrix products of FP8 operands: by `torch._scaled_mm`, or of the same values decoded."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pumice import _memory
from pumice.fp8 import _kernels
from pumice.fp8._kernels import Format
from pumice.fp8._quantize import encoded
from pumice.fp8._tensor import ScaledTensor

_FLOAT8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_ALIGNMENT = 16
# malloc reuses smaller blocks well. Larger ones, such as an output head's, it returns at once.
_POOLED_BYTES = range(2**17, 2**25)


@functools.cache
def has_fp8(device: torch.device) -> bool:
    # ROCm's FP8 formats are others.
    on_nvidia = device.type == "cuda" and torch.version.hip is None
    return on_nvidia and torch.cuda.get_device_capability(device) >= (8, 9)


class Operand(NamedTuple):
    """A matrix whose rows are summed along: a payload, its values, or both."""

    payload: Tensor | None
    scale: Tensor
    format: Format
    decoded: Tensor | None = None


class Operands(NamedTuple):
    straight: Operand
    transposed: Operand
    amax: Tensor


class Multiplier(NamedTuple):
    """How one call of a layer casts and multiplies. Results have `dtype`."""

    native: bool
    per_row: bool
    dtype: torch.dtype

    def cast(
        self,
        x: Tensor,
        format: Format,
        *,
        straight: bool,
        transposed: bool,
        history: Tensor | None = None,
        keep: bool = False,
    ) -> Operands:
        """Makes only the operands asked for. With `keep` the transposed one has a payload."""
        source = encoded(x)
        if self.per_row:
            other = source._replace(values=source.values.t())
            rows = self._by_rows(source, format) if straight else None
            columns = self._by_rows(other, format) if transposed else None
            absent = Operand(None, x, format)
            return Operands(rows or absent, columns or absent, x)

        known_amax = None
        if isinstance(x, ScaledTensor) and source.format is not None and history is None:
            if self.native and not transposed and x.format == format:
                stored = Operand(source.values.contiguous(), x.scale, format)
                return Operands(stored, Operand(None, x.scale, format), x.amax)
            known_amax = x.amax
        payload = flipped = rounded = None
        if straight if self.native else keep:
            payload = room(source.values, x.shape, torch.uint8)
        if self.native and transposed:
            flipped = room(source.values, x.shape[::-1], torch.uint8)
        if not self.native:
            rounded = room(source.values, x.shape, self.dtype)
        scale, amax = _kernels.cast_into(
            source,
            format,
            known_amax=known_amax,
            history=history,
            payload=payload,
            transposed=flipped,
            rounded=rounded,
        )
        flipped = flipped if self.native else _transpose(payload)
        first = Operand(payload, scale, format, rounded)
        return Operands(first, Operand(flipped, scale, format, _transpose(rounded)), amax)

    def multiply(
        self,
        left: Operand,
        right: Operand,
        bias: Tensor | None = None,
        wide: bool = False,
    ) -> Tensor:
        """left @ right.T + bias. `wide` asks for float32 where that costs no arithmetic."""
        if self.native:
            with torch.autocast(left.scale.device.type, enabled=False):
                product = _scaled_product(left, right, torch.float32 if wide else self.dtype)
            return product if bias is None else product.add_(bias)
        first, second = self._decoded(left), self._decoded(right).t()
        product = room(first, (len(first), second.shape[1]), self.dtype)
        if bias is None:
            return torch.mm(first, second, out=product)
        return torch.addmm(bias.to(self.dtype), first, second, out=product)

    def _by_rows(self, source: _kernels.Encoded, format: Format) -> Operand:
        payload, scale, _ = _kernels.cast(source, format, per_row=True)
        return Operand(payload, scale, format)

    def _decoded(self, operand: Operand) -> Tensor:
        payload, scale, format, decoded = operand
        if decoded is not None:
            return decoded
        assert payload is not None
        stored = payload if payload.is_contiguous() else payload.t()
        values = _kernels.decode(stored, scale, format, out=room(stored, stored.shape, self.dtype))
        return values if stored is payload else values.t()


def room(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """From the pool: small payloads among large temporaries would fragment malloc's heap."""
    count = math.prod(shape)
    if count * dtype.itemsize not in _POOLED_BYTES or not like.is_cpu:
        return like.new_empty(shape, dtype=dtype)
    if dtype.is_floating_point:
        return _memory.empty(like, shape, dtype)
    pairs = _memory.empty(like, [(count + 1) // 2], torch.float16)
    return pairs.view(dtype)[:count].view(shape)


def _transpose(matrix: Tensor | None) -> Tensor | None:
    return None if matrix is None else matrix.t()


def _scaled_product(left: Operand, right: Operand, dtype: torch.dtype) -> Tensor:
    assert left.payload is not None
    assert right.payload is not None
    columns, inner = right.payload.shape
    extra_columns, extra_inner = -columns % _ALIGNMENT, -inner % _ALIGNMENT
    first = _padded(left.payload, 0, extra_inner).view(_FLOAT8[left.format])
    second = _padded(right.payload, extra_columns, extra_inner).view(_FLOAT8[right.format]).t()
    if left.scale.dim() == 0:
        product = torch._scaled_mm(first, second, left.scale, right.scale, out_dtype=dtype)
    else:
        column_scales = _padded(right.scale, extra_columns, 0).view(1, -1)
        if dtype == torch.bfloat16 and right.format == "e4m3":
            product = torch._scaled_mm(first, second, left.scale, column_scales, out_dtype=dtype)
        else:
            # Cards apply scales by row only to bfloat16 results, and with E4M3 on the right.
            one = left.scale.new_ones(())
            product = torch._scaled_mm(first, second, one, one, out_dtype=torch.float32)
            product = product.mul_(left.scale).mul_(column_scales).to(dtype)
    if extra_columns == 0:
        return product
    return product[:, :columns].clone(memory_format=torch.contiguous_format)


def _padded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    return torch.nn.functional.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix
