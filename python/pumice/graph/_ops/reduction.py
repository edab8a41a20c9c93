"""Reductions, running totals and ranking."""

import math
from typing import Any

import torch
from torch import Tensor

from pumice.graph._ops.registry import Kernel, Op, number, operator


def _extreme(x: Tensor, axes: list[int], keep: bool, largest: bool) -> Tensor:
    if x.numel():
        return x.amax(axes, keep) if largest else x.amin(axes, keep)
    neutral: Any = not largest
    if x.is_floating_point():
        neutral = -math.inf if largest else math.inf
    elif x.dtype != torch.bool:
        neutral = torch.iinfo(x.dtype).min if largest else torch.iinfo(x.dtype).max
    return torch.full_like(x.sum(axes, keep), neutral, dtype=x.dtype)


def _product(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x if keep else x.squeeze(axes)


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def _mean(x: Tensor, axes: list[int], keep: bool) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, keep)
    count = math.prod(x.shape[axis] for axis in axes)
    return x.sum(axes, keep).div(count or 1, rounding_mode="trunc")


_REDUCTIONS: dict[str, Kernel] = {
    "ReduceL1": lambda x, axes, keep: x.abs().sum(axes, keep),
    "ReduceL2": lambda x, axes, keep: torch.linalg.vector_norm(_real(x), 2, axes, keep),
    "ReduceLogSum": lambda x, axes, keep: _real(x).sum(axes, keep).log(),
    "ReduceLogSumExp": lambda x, axes, keep: _real(x).logsumexp(axes, keep),
    "ReduceMax": lambda x, axes, keep: _extreme(x, axes, keep, True),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes, keep: _extreme(x, axes, keep, False),
    "ReduceProd": _product,
    "ReduceSum": torch.sum,
    "ReduceSumSquare": lambda x, axes, keep: (x * x).sum(axes, keep),
}


@operator(*_REDUCTIONS, host=(1,), former=("axes",))
def reduce(op: Op) -> Kernel:
    function, keep = _REDUCTIONS[op.node.op_type], bool(op.get("keepdims", 1))
    none_means_all = not op.get("noop_with_empty_axes", 0)

    def run(x: Tensor, axes: Any = None) -> Tensor:
        axes = [axes] if isinstance(axes, int) else axes
        if not axes and none_means_all:
            axes = list(range(x.ndim))
        # A sum can overflow float16 though its logarithm does not.
        wide = x.float() if x.dtype == torch.float16 and "Log" in op.node.op_type else x
        # With no axes, the steps around the reduction (a square, a logarithm) still apply.
        result: Tensor = function(wide, axes, keep) if axes else function(wide[None], [0], False)
        return result if wide is x and x.is_floating_point() else result.to(x.dtype)

    return run


@operator("ArgMax", "ArgMin", fixed=None)
def arg_extreme(op: Op) -> Kernel:
    function = torch.argmax if op.node.op_type == "ArgMax" else torch.argmin
    axis, keep = op.get("axis", 0), bool(op.get("keepdims", 1))
    if op.get("select_last_index", 0):
        return lambda x: x.shape[axis] - 1 - function(x.flip(axis), axis, keep)
    return lambda x: function(x, axis, keep)


@operator("CumSum", "CumProd", host=(1,))
def cumulative(op: Op) -> Kernel:
    adds = op.node.op_type == "CumSum"
    function, neutral = (torch.cumsum, 0) if adds else (torch.cumprod, 1)
    reverse, exclusive = op.get("reverse", 0), op.get("exclusive", 0)

    def run(x: Tensor, axis: Any) -> Tensor:
        axis = number(axis)
        x = x.flip(axis) if reverse else x
        if exclusive and x.shape[axis]:
            first = torch.full_like(x.narrow(axis, 0, 1), neutral)
            x = torch.cat([first, x.narrow(axis, 0, x.shape[axis] - 1)], axis)
        totals = function(x, axis, dtype=x.dtype)
        return totals.flip(axis) if reverse else totals

    return run


@operator("LogCumSumExp")
def log_cum_sum_exp(op: Op) -> Kernel:
    axis = op.get("axis", 0)
    return lambda x: x.logcumsumexp(axis)


@operator("TopK", host=(1,), former=("k",))
def top_k(op: Op) -> Kernel:
    axis, largest = op.get("axis", -1), bool(op.get("largest", 1))

    def run(x: Tensor, k: Any = None) -> tuple[Tensor, ...]:
        # ONNX gives ties to the lower index, which torch.topk does not promise.
        ranked = x.sort(dim=axis, descending=largest, stable=True)
        return tuple(each.narrow(axis, 0, number(k)) for each in ranked)

    return run
