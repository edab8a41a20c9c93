"""Elementwise arithmetic, comparison and logic."""

import functools
from typing import Any

import torch
from torch import Tensor

from pumice.graph._ops.registry import Kernel, Op, operator, plain

_NARROW_FLOATS = (torch.float32, torch.float16, torch.bfloat16)

for _name in (
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cos", "Cosh", "Exp", "Expm1"),
    *("Log", "Log1p", "Neg", "Reciprocal", "Sin", "Sinh", "Sqrt", "Tan"),
):
    plain(_name, getattr(torch, _name.lower()))
for _name in ("Ceil", "Floor", "Round"):
    plain(_name, getattr(torch, _name.lower()), fixed=None)
plain("Sign", lambda x: torch.where(x.isnan(), x.detach(), x.sign()), fixed=None)
plain("Erf", lambda x: x.erf() if x.is_floating_point() else x.erf().to(x.dtype))
plain("IsNaN", torch.isnan, fixed=None)
plain("Not", torch.logical_not, fixed=None)
plain("BitwiseNot", torch.bitwise_not, fixed=None)
plain("Where", torch.where, fixed=(0,))
plain("Max", lambda *inputs: functools.reduce(torch.maximum, inputs))
plain("Min", lambda *inputs: functools.reduce(torch.minimum, inputs))
plain("Sum", lambda *inputs: functools.reduce(torch.add, inputs))
plain("Mean", lambda *inputs: functools.reduce(torch.add, inputs) / len(inputs))


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _power(base: Tensor, exponent: Tensor | float) -> Tensor:
    """The two may differ in type, and torch would compute in that of the one with dimensions."""
    if base.is_floating_point():
        if not isinstance(exponent, Tensor) or exponent.dtype == base.dtype:
            return torch.pow(base, exponent)
        wide = torch.float64 if exponent.dtype not in _NARROW_FLOATS else torch.float32
        wide = torch.promote_types(wide, base.dtype)
    else:
        if not isinstance(exponent, Tensor):
            wide = torch.int64 if isinstance(exponent, int) else torch.float64
            exponent = torch.full((), exponent, dtype=wide, device=base.device)
        wide = torch.float64 if exponent.is_floating_point() else torch.int64
    return torch.pow(base.to(wide), exponent.to(wide)).to(base.dtype)


_ARITHMETIC: dict[str, Kernel] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": _divide,
    "Pow": _power,
}
_LOGIC: dict[str, Kernel] = {
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Xor": torch.logical_xor,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
}


@operator("Add", "Sub", "Mul", "Div")
@operator("Pow", scalars=(1,))
@operator(*_LOGIC, fixed=None)
def binary(op: Op) -> Kernel:
    function = (_ARITHMETIC | _LOGIC)[op.node.op_type]
    axis = op.get("axis") if op.get("broadcast") else None
    if axis is None:
        return function
    # Before opset 7, the second operand's dimensions start at `axis`.

    def run(a: Tensor, b: Tensor | float) -> Any:
        if isinstance(b, Tensor):
            b = b.reshape(b.shape + (1,) * (a.ndim - axis % a.ndim - b.ndim))
        return function(a, b)

    return run


@operator("Mod")
def mod(op: Op) -> Kernel:
    return torch.fmod if op.choice("fmod", 0, 1) else torch.remainder


@operator("BitShift", fixed=None)
def bit_shift(op: Op) -> Kernel:
    left = op.choice("direction", "LEFT", "RIGHT") == "LEFT"
    return torch.bitwise_left_shift if left else torch.bitwise_right_shift


@operator("IsInf", fixed=None)
def is_inf(op: Op) -> Kernel:
    negative, positive = bool(op.get("detect_negative", 1)), bool(op.get("detect_positive", 1))
    return lambda x: (x.isneginf() & negative) | (x.isposinf() & positive)


@operator("Clip", former=("min", "max"))
def clip(op: Op) -> Kernel:
    def run(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
        return x if low is None and high is None else torch.clamp(x, low, high)

    return run


@operator("Cast")
def cast(op: Op) -> Kernel:
    dtype = op.dtype(op["to"])
    return lambda x: x.to(dtype)


@operator("CastLike", fixed=(1,))
def cast_like(op: Op) -> Kernel:
    return lambda x, other: x.to(other.dtype)


BROADCASTING = (*_ARITHMETIC, *_LOGIC, "Where", "Max", "Min", "Sum", "Mean", "Mod", "BitShift")
