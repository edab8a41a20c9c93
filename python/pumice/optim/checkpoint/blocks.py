"""Where a tensor's shards lie, and how 8-bit codes move between two ways of sharding it.

Each shard has blocks of its own: 256 codes in its own row-major order. So a code keeps its place in
the whole tensor, but which scale it goes with depends on the shards that it was written under.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pumice._engine import formats, shards
from pumice._engine.formats import StoredMoment

BLOCK_SIZE = 256

# The indices of each dimension that a shard holds.
Box = tuple[range, ...]
# The boundaries of the shards in each dimension, from 0 to its size.
Cuts = Sequence[Sequence[int]]


def block_count(count: int) -> int:
    return formats.block_count(count, BLOCK_SIZE)


def uncut(shape: Sequence[int]) -> Cuts:
    return [[0, size] for size in shape]


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def cells(cuts: Cuts) -> Iterator[tuple[Box, slice]]:
    """Each shard in row-major order, and where its scales lie if all are joined in that order."""
    start = 0
    for box in itertools.product(*([range(*p) for p in itertools.pairwise(c)] for c in cuts)):
        stop = start + block_count(volume(box))
        yield box, slice(start, stop)
        start = stop


def scale_count(cuts: Cuts) -> int:
    return sum(block_count(volume(box)) for box, _ in cells(cuts))


def layout_of(op: str, parameter: Tensor) -> tuple[Cuts, Box]:
    """The parameter's cuts, and this rank's box."""
    if not shards.is_distributed(parameter):
        return uncut(parameter.shape), tuple(map(range, parameter.shape))
    mesh = parameter.device_mesh
    cuts, boxes = _grid(parameter.shape, tuple(mesh.shape), parameter.placements)
    box = boxes[tuple(mesh.get_coordinate() or ())]
    filled = {each for each in boxes.values() if volume(each)}
    held = shards.local(parameter).shape
    fits = held == tuple(map(len, box)) or held.numel() == volume(box) == 0
    if not fits or filled != {each for each, _ in cells(cuts)}:
        raise ValueError(
            f"{op}: expected each shard to be one box of its parameter, which a checkpoint needs; "
            f"got {list(held)} of {list(parameter.shape)} under {parameter.placements}"
        )
    return cuts, box


@functools.lru_cache(maxsize=256)
def _grid(
    shape: torch.Size, mesh_shape: tuple[int, ...], placements: tuple[Any, ...]
) -> tuple[Cuts, dict[tuple[int, ...], Box]]:
    # The function by which torch.distributed.checkpoint places the codes.
    from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset as locate

    boxes = {}
    for coordinate in itertools.product(*map(range, mesh_shape)):
        sizes, starts = locate(shape, mesh_shape, list(coordinate), placements)
        boxes[coordinate] = tuple(range(a, a + n) for a, n in zip(starts, sizes, strict=True))
    cuts = [
        sorted({0, size} | {box[dim].start for box in boxes.values() if volume(box)})
        for dim, size in enumerate(shape)
    ]
    return cuts, boxes


def lines_up(parameter: Tensor, cuts: Cuts) -> bool:
    """Whether the shards' blocks are the whole tensor's, and each rank has equally many."""
    if not shards.is_distributed(parameter):
        return True
    mesh, placements = parameter.device_mesh, parameter.placements
    count = math.prod(mesh.size(d) for d, each in enumerate(placements) if not each.is_replicate())
    return count == 1 or (
        all(each.is_replicate() or getattr(each, "dim", None) == 0 for each in placements)
        and parameter.numel() % (count * BLOCK_SIZE) == 0
        and all(volume(box) * count == parameter.numel() for box, _ in cells(cuts))
    )


def part(tensor: Tensor, box: Box, origin: Box | None = None) -> Tensor:
    """`box` of a tensor that holds `origin`, or else everything."""
    starts = [each.start for each in origin] if origin else [0] * len(box)
    return tensor[tuple(slice(r.start - a, r.stop - a) for r, a in zip(box, starts, strict=True))]


def reblocked(
    op: str, moment: StoredMoment, codes: Tensor, scales: Tensor, cuts: Cuts, box: Box
) -> dict[str, Tensor]:
    """The moment's state for `box`, from its codes and all scales that were written under `cuts`.

    A block whose codes shared a scale is kept exactly. Others are decoded and rounded again.
    """
    if volume(box) == 0:
        return moment.zeros(codes.shape, codes.device)
    for cell, place in cells(cuts):
        if cell == box:
            return {moment.values_key: codes, moment.scales_key: scales[place]}

    count, blocks = codes.numel(), block_count(codes.numel())
    padded = scales.new_empty(blocks * BLOCK_SIZE)
    old = padded[:count].view(codes.shape)
    for cell, place in cells(cuts):
        shared = tuple(
            range(max(a.start, b.start), min(a.stop, b.stop))
            for a, b in zip(cell, box, strict=True)
        )
        if volume(shared):
            part(old, shared, box).copy_(_scale_of_each(scales[place], cell, shared))
    padded[count:] = padded[count - 1]

    unscaled = {moment.values_key: codes, moment.scales_key: old.new_ones(blocks)}
    new = moment.encode(op, moment.decode(op, unscaled, codes.shape).mul_(old))
    least, most = padded.view(blocks, BLOCK_SIZE).aminmax(dim=1)
    kept = least == most
    kept_codes = kept.repeat_interleave(BLOCK_SIZE)[:count].view(codes.shape)
    return {
        moment.values_key: torch.where(kept_codes, codes, new[moment.values_key]),
        moment.scales_key: torch.where(kept, most, new[moment.scales_key]),
    }


def _scale_of_each(scales: Tensor, cell: Box, wanted: Box) -> Tensor:
    """The scale of each element of `wanted`, which lies in the shard `cell`."""
    rows = (wanted[0], *cell[1:])
    first, skipped = divmod((wanted[0].start - cell[0].start) * volume(cell[1:]), BLOCK_SIZE)
    end = skipped + volume(rows)
    spread = scales[first : first + block_count(end)].repeat_interleave(BLOCK_SIZE)
    return part(spread[skipped:end].view([len(each) for each in rows]), wanted, rows)
