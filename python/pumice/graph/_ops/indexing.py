"""Gathers, scatters and selections."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from pumice.graph._ops.registry import Kernel, Op, operator, plain

plain("NonZero", lambda x: torch.atleast_1d(x).nonzero().T[: x.ndim], fixed=None)


def _from_start(indices: Tensor, size: int) -> Tensor:
    """Indices out of range stay so, for torch to refuse."""
    indices = indices.long()
    return torch.where(indices < 0, indices + size, indices)


@operator("Gather", fixed=(1,), scalars=(1,))
def gather(op: Op) -> Kernel:
    axis = op.get("axis", 0)

    def run(x: Tensor, indices: Tensor | int) -> Tensor:
        if isinstance(indices, int):
            return x.select(axis, indices)
        first = axis % x.ndim
        indices = _from_start(indices, x.shape[axis])
        if first == 0 and x.ndim == 2:
            return functional.embedding(indices, x)
        shape = x.shape[:first] + indices.shape + x.shape[first + 1 :]
        return x.index_select(first, indices.reshape(-1)).reshape(shape)

    return run


@operator("GatherElements", fixed=(1,))
def gather_elements(op: Op) -> Kernel:
    axis = op.get("axis", 0)
    return lambda x, indices: x.gather(axis, _from_start(indices, x.shape[axis]))


@operator("GatherND", fixed=(1,))
def gather_nd(op: Op) -> Kernel:
    batches = op.get("batch_dims", 0)

    def run(x: Tensor, indices: Tensor) -> Tensor:
        leading = [
            torch.arange(size, device=x.device).view(-1, *[1] * (indices.ndim - 2 - axis))
            for axis, size in enumerate(indices.shape[:batches])
        ]
        coordinates = (*leading, *indices.long().unbind(-1))
        return x[coordinates] if coordinates else x.expand(indices.shape[:-1] + x.shape)

    return run


_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _scatter(x: Tensor, axis: int, indices: Tensor, updates: Tensor, reduction: str) -> Tensor:
    updates = updates.to(x.dtype)  # they differ under autocast
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@operator("Scatter", "ScatterElements", fixed=(1,))
def scatter_elements(op: Op) -> Kernel:
    axis, reduction = op.get("axis", 0), op.choice("reduction", "none", *_REDUCTIONS)
    return lambda x, indices, updates: _scatter(
        x, axis, _from_start(indices, x.shape[axis]), updates, reduction
    )


@operator("ScatterND", fixed=(1,))
def scatter_nd(op: Op) -> Kernel:
    reduction = op.choice("reduction", "none", *_REDUCTIONS)

    def run(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
        depth = indices.shape[-1]
        count, width = math.prod(x.shape[:depth]), math.prod(x.shape[depth:])
        # Looking the rows up checks each coordinate's range, which arithmetic would not.
        numbers = torch.arange(count, device=x.device).view(x.shape[:depth])
        rows = numbers[indices.long().unbind(-1)].expand(indices.shape[:-1]).reshape(-1, 1)
        updates = updates.reshape(len(rows), width)
        flat = _scatter(x.reshape(count, width), 0, rows.expand_as(updates), updates, reduction)
        return flat.view(x.shape)

    return run


@operator("Compress", fixed=(1,))
def compress(op: Op) -> Kernel:
    axis = op.get("axis")

    def run(x: Tensor, condition: Tensor) -> Tensor:
        kept = condition.nonzero().view(-1)
        return x.flatten()[kept] if axis is None else x.index_select(axis, kept)

    return run


def reverse_prefixes(x: Tensor, lengths: Tensor) -> Tensor:
    """Reverses the first `lengths[b]` steps of each column b of [steps, batch, ...]."""
    steps = torch.arange(len(x), device=x.device).unsqueeze(1)
    sources = torch.where(steps < lengths, lengths - 1 - steps, steps)
    return x[sources, torch.arange(x.shape[1], device=x.device)]


@operator("ReverseSequence", fixed=(1,))
def reverse_sequence(op: Op) -> Kernel:
    time = op.choice("time_axis", 0, 1)
    op.choice("batch_axis", 1 - time)
    return lambda x, lengths: reverse_prefixes(x.transpose(0, time), lengths).transpose(0, time)
