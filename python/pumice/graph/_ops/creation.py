"""Operators that make a tensor from shapes and numbers."""

import math
from typing import Any

import torch
from torch import Tensor

from pumice.graph._ops.registry import Kernel, Op, Target, Unsupported, number, operator


@operator("Constant", fixed=None)
def constant(op: Op) -> Kernel:
    ((kind, value),) = (each for each in op.node.attributes.items() if each[0][:2] != "__")
    if kind not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise Unsupported(kind)
    if kind != "value":
        value = torch.tensor(value, dtype=torch.float32 if "float" in kind else torch.int64)
    tensor = op.target.place(value)
    return lambda: tensor


@operator("ConstantOfShape", host=(0,), fixed=None)
def constant_of_shape(op: Op) -> Kernel:
    value = op.get("value", torch.zeros(1, dtype=torch.float32))
    value = Target(torch.device("cpu"), op.target.floats).place(value)
    fill, dtype = value.item(), value.dtype

    def run(shape: list[int]) -> Tensor:
        op.require_size(shape, dtype)
        return torch.full(shape, fill, dtype=dtype, device=op.target.device)

    return run


@operator("Shape", fixed=None)
def shape(op: Op) -> Kernel:
    part = slice(op.get("start", 0), op.get("end"))
    return lambda x: torch.tensor(x.shape[part], dtype=torch.int64, device="cpu")


@operator("Size", fixed=None)
def size(op: Op) -> Kernel:
    return lambda x: torch.tensor(x.numel(), device="cpu")


@operator("Range", sized_by=(0, 1, 2), fixed=None)
def range_(op: Op) -> Kernel:
    def run(*bounds: Tensor) -> Tensor:
        start, limit, delta = (each.item() for each in bounds)
        dtype, device = op.converted(bounds[0].dtype), op.target.device
        if delta == 0:
            raise ValueError("delta is 0")
        if dtype.is_floating_point:
            count = max(math.ceil((limit - start) / delta), 0)
        else:
            count = max(-int((start - limit) // delta), 0)
        op.require_size([count], dtype)
        if not dtype.is_floating_point:
            return torch.arange(start, start + count * delta, delta, dtype=dtype, device=device)
        steps = torch.arange(count, dtype=torch.promote_types(dtype, torch.float32), device=device)
        return (start + steps * delta).to(dtype)

    return run


@operator("EyeLike", fixed=None)
def eye_like(op: Op) -> Kernel:
    dtype, diagonal = op.dtype(op["dtype"]) if op.get("dtype") else None, op.get("k", 0)
    return lambda x: torch.ones_like(x, dtype=dtype).triu(diagonal).tril(diagonal)


@operator("OneHot", host=(1,), fixed=(0,))
def one_hot(op: Op) -> Kernel:
    axis = op.get("axis", -1)

    def run(indices: Tensor, depth: Any, values: Tensor) -> Tensor:
        depth = int(number(depth))
        op.require_size([*indices.shape, depth], values.dtype)
        indices = indices.long()
        if op.opset >= 11:
            indices = torch.where(indices < 0, indices + depth, indices)
        hot = indices.unsqueeze(-1) == torch.arange(depth, device=indices.device)
        return torch.where(hot, values[1], values[0]).movedim(-1, axis)

    return run
