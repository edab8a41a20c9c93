"""What `AdamW` keeps for a parameter. docs/fp8-optimizer.md gives the layout."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pumice import _C
from pumice.fp8._kernels import STORAGE
from pumice.fp8._quantize import quantize
from pumice.fp8._tensor import ScaledTensor
from pumice.optim._moments import BLOCK_SIZE, FLOAT32, Moment

MASTER = "master"
MOMENT_NAMES = ("exp_avg", "exp_avg_sq")
_VALUE_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "float16": torch.float16}
MOMENT_FORMATS = (*_VALUE_DTYPES, "float32")


class _ScaledMoment(Moment):
    """Small floats, with a power of two for every 256. The key of the codes names their format."""

    def __init__(self, name: str, format: str, *, signed: bool) -> None:
        super().__init__(name, signed=signed)
        self.codes_key = f"{name}_{format}"
        self.keys = (name, self.codes_key, self.scales_key)
        self.codec = int(_C.Codec[f"{format}_{'signed' if signed else 'positive'}"])
        self.code_dtype = STORAGE[format]
        self._value_dtype = _VALUE_DTYPES[format]

    def values(self, op: str, state: Mapping[str, Tensor]) -> Tensor:
        if self.name in state:
            return state[self.name]
        levels = state[self.codes_key].contiguous().view(self._value_dtype).float()
        scales = state[self.scales_key].repeat_interleave(BLOCK_SIZE)[: levels.numel()]
        return levels.mul_(scales.view(levels.shape))

    def stored(
        self, op: str, parameter: Tensor, state: Mapping[str, Tensor], coded: bool
    ) -> dict[str, Tensor]:
        if self.codes_key in state:
            # Unlike the 8-bit optimizers' codes, these can spell values that no moment has.
            levels = state[self.codes_key].view(self._value_dtype).half()
            if not levels.isfinite().all() or (not self.signed and (levels < 0).any()):
                raise ValueError(f"{op}: {self.codes_key} holds negative or non-finite values")
        return super().stored(op, parameter, state, coded)


class _FloatMoment(Moment):
    """float32 for a parameter of any size."""

    def __init__(self, name: str, *, signed: bool) -> None:
        super().__init__(name, signed=signed)
        self.keys = (name,)  # type: ignore[assignment]

    def operand(self, state: Mapping[str, Tensor]) -> tuple[Any, ...]:
        return FLOAT32, state[self.name], None

    def zeros(self, parameter: Tensor, coded: bool) -> dict[str, Tensor]:
        return super().zeros(parameter, coded=False)

    def stored(
        self, op: str, parameter: Tensor, state: Mapping[str, Tensor], coded: bool
    ) -> dict[str, Tensor]:
        return super().stored(op, parameter, state, coded=False)


@functools.cache
def moment(name: str, format: str) -> Moment:
    signed = name == "exp_avg"
    if format == "float32":
        return _FloatMoment(name, signed=signed)
    return _ScaledMoment(name, format, signed=signed)


def foreign_moments(moments: tuple[Moment, ...], state: Mapping[str, Any]) -> list[Moment]:
    """Those of `state` that are coded in another format than the given ones."""
    every = (moment(name, format) for name in MOMENT_NAMES for format in _VALUE_DTYPES)
    return [each for each in every if each not in moments and each.codes_key in state]


def master_for(weight: ScaledTensor, old: ScaledTensor | None) -> ScaledTensor:
    """An FP8 weight in float16, with the finer values of `old` wherever they round to it."""
    values = weight.dequantize(torch.float32)
    if old is not None:
        unchanged = old.recast(weight.format).dequantize(torch.float32) == values
        values = torch.where(unchanged, old.dequantize(torch.float32), values)
    return quantize(values, "float16")
