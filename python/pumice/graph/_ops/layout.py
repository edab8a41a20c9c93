"""Operators that rearrange, cut, join or pad tensors."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pumice.graph._ops.registry import Kernel, Op, number, operator, plain

plain("Identity", lambda x: x)


@operator("Reshape", host=(1,))
def reshape(op: Op) -> Kernel:
    zero_copies = not op.get("allowzero", 0)

    def run(x: Tensor, shape: list[int]) -> Tensor:
        if zero_copies and 0 in shape:
            shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
        return x.reshape(shape)

    return run


@operator("Flatten")
def flatten(op: Op) -> Kernel:
    axis = op.get("axis", 1)
    return lambda x: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", host=(1,), former=("axes",))
def squeeze(op: Op) -> Kernel:
    def run(x: Tensor, axes: Any = None) -> Tensor:
        if axes is None or axes == []:
            return x.squeeze()
        axes = axes if isinstance(axes, list) else [axes]
        if any(x.shape[axis] != 1 for axis in axes):
            raise ValueError(f"axes {axes} of shape {list(x.shape)} do not all have size 1")
        return x.squeeze(axes)

    return run


@operator("Unsqueeze", host=(1,), former=("axes",))
def unsqueeze(op: Op) -> Kernel:
    def run(x: Tensor, axes: Any = None) -> Tensor:
        axes = axes if isinstance(axes, list) else [axes]
        rank = x.ndim + len(axes)
        for axis in sorted(axis + rank if axis < 0 else axis for axis in axes):
            x = x.unsqueeze(axis)
        return x

    return run


@operator("Transpose")
def transpose(op: Op) -> Kernel:
    order = op.get("perm")
    return lambda x: x.permute(order or tuple(reversed(range(x.ndim))))


@operator("Expand", host=(1,))
def expand(op: Op) -> Kernel:
    def run(x: Tensor, shape: list[int]) -> Tensor:
        shape = [1] * (x.ndim - len(shape)) + list(shape)
        own = [1] * (len(shape) - x.ndim) + list(x.shape)
        sizes = [have if want == 1 else want for have, want in zip(own, shape, strict=True)]
        op.require_size(sizes, x.dtype)
        return x.expand(sizes)

    return run


@operator("Tile", host=(1,))
def tile(op: Op) -> Kernel:
    def run(x: Tensor, repeats: list[int]) -> Tensor:
        op.require_size([a * b for a, b in zip(x.shape, repeats, strict=True)], x.dtype)
        return x.repeat(repeats)

    return run


@operator("Concat")
def concat(op: Op) -> Kernel:
    axis = op["axis"]
    return lambda *inputs: torch.cat(inputs, axis)


@operator("Split", host=(1,), former=("split",))
def split(op: Op) -> Kernel:
    axis, count = op.get("axis", 0), len(op.node.outputs)
    op.choice("num_outputs", count)

    def run(x: Tensor, sizes: list[int] | None = None) -> tuple[Tensor, ...]:
        if not sizes:
            length = x.shape[axis]
            part = -(-length // count)
            sizes = [max(0, min(part, length - part * index)) for index in range(count)]
        return x.split_with_sizes(sizes, axis)

    return run


@operator("Slice", host=(1, 2, 3, 4), former=("starts", "ends", "axes"))
def slice_(op: Op) -> Kernel:
    def run(
        x: Tensor,
        starts: list[int],
        ends: list[int],
        axes: list[int] | None = None,
        steps: list[int] | None = None,
    ) -> Tensor:
        count = len(starts)
        for start, end, axis, step in zip(
            starts, ends, axes or range(count), steps or [1] * count, strict=True
        ):
            size = x.shape[axis]
            # Going backwards from before the first element, ONNX takes that one and Python none.
            kept = range(*slice(max(start, -size), end, step).indices(size))
            ascending = kept if step > 0 else kept[::-1]
            part = slice(0, 0)
            if kept:
                part = slice(ascending[0], ascending[-1] + 1, min(ascending.step, size))
            x = x[(slice(None),) * (axis % x.ndim) + (part,)]
            x = x if step > 0 else x.flip(axis)
        return x

    return run


def pad_with(x: Tensor, before: list[int], after: list[int], value: float = 0) -> Tensor:
    """Pads the last dimensions with a constant; a negative amount crops."""
    pairs = reversed(list(zip(before, after, strict=True)))
    return functional.pad(x, [amount for pair in pairs for amount in pair], value=value)


def _sources(mode: str, size: int, before: int, after: int, device: torch.device) -> Tensor:
    """Where each element of a padded axis comes from."""
    positions = torch.arange(-before, size + after, device=device)
    if mode == "edge" or size == 1:
        return positions.clamp(0, size - 1)
    if mode == "wrap":
        return positions % size
    return size - 1 - (positions % (2 * size - 2) - size + 1).abs()


@operator("Pad", host=(1, 3), scalars=(2,), former=("pads", "value"))
def pad(op: Op) -> Kernel:
    mode = op.choice("mode", "constant", "reflect", "edge", "wrap")

    def run(x: Tensor, pads: list[int], value: Any = None, axes: Any = None) -> Tensor:
        axes = range(x.ndim) if axes is None else axes
        before, after = [0] * x.ndim, [0] * x.ndim
        for axis, first, last in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
            before[axis], after[axis] = first, last
        growth = [max(each, 0) for each in before], [max(each, 0) for each in after]
        crop = [min(each, 0) for each in before], [min(each, 0) for each in after]
        op.require_size(map(sum, zip(x.shape, *growth, strict=True)), x.dtype)
        if mode == "constant":
            if isinstance(value, int) and float(value) != value:
                # torch takes the value as a double.
                value = x.new_full((), value)
            if not isinstance(value, Tensor):
                x = pad_with(x, *growth, value or 0)
            else:
                # The value may have a gradient, and may lie on the device.
                inside = pad_with(torch.ones_like(x, dtype=torch.bool), *growth)
                fill = value.reshape(()).to(x.dtype) if value.numel() else x.new_zeros(())
                x = torch.where(inside, pad_with(x, *growth), fill)
            # Cropping may reach into the other side's padding.
            return pad_with(x, *crop) if min(pads, default=0) < 0 else x
        x = pad_with(x, *crop) if min(pads, default=0) < 0 else x
        for axis, (first, last) in enumerate(zip(*growth, strict=True)):
            if first or last:
                x = x.index_select(axis, _sources(mode, x.shape[axis], first, last, x.device))
        return x

    return run


@operator("CenterCropPad", host=(1,))
def center_crop_pad(op: Op) -> Kernel:
    def run(x: Tensor, shape: list[int]) -> Tensor:
        before, after = [0] * x.ndim, [0] * x.ndim
        for axis, size in zip(op.get("axes", range(x.ndim)), shape, strict=True):
            growth = size - x.shape[axis]
            before[axis] = int(growth / 2)
            after[axis] = growth - before[axis]
        op.require_size(map(sum, zip(x.shape, before, after, strict=True)), x.dtype)
        return pad_with(x, before, after)

    return run


@operator("DepthToSpace")
def depth_to_space(op: Op) -> Kernel:
    block, mode = op["blocksize"], op.choice("mode", "DCR", "CRD")

    def run(x: Tensor) -> Tensor:
        if mode == "DCR":
            x = x.unflatten(1, (block * block, -1)).transpose(1, 2).flatten(1, 2)
        return functional.pixel_shuffle(x, block)

    return run


@operator("SpaceToDepth")
def space_to_depth(op: Op) -> Kernel:
    block, mode = op["blocksize"], op.choice("mode", "DCR", "CRD")

    def run(x: Tensor) -> Tensor:
        blocks = torch.unflatten(x, 3, (x.shape[3] // block, block))
        blocks = torch.unflatten(blocks, 2, (x.shape[2] // block, block))
        order = (1, 3, 5) if mode == "CRD" else (3, 5, 1)
        return blocks.permute(0, *order, 2, 4).flatten(1, 3)

    return run


@operator("Trilu", host=(1,))
def trilu(op: Op) -> Kernel:
    function = torch.triu if op.get("upper", 1) else torch.tril
    return lambda x, diagonal=None: function(x, number(diagonal) or 0)
