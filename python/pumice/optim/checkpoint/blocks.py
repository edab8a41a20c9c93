"""Where a tensor's shards lie, and how codes move between two ways of sharding it.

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
    cuts, boxes = grid(parameter.shape, tuple(mesh.shape), parameter.placements)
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
def grid(
    shape: torch.Size, mesh_shape: tuple[int, ...], placements: tuple[Any, ...]
) -> tuple[Cuts, dict[tuple[int, ...], Box]]:
    """The cuts of a tensor that lies so on a mesh, and the box at each coordinate."""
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


def unpacked(moment: StoredMoment, codes: Tensor, shape: Sequence[int]) -> Tensor:
    """One code an element, in this shape."""
    if moment.is_packed:
        codes = torch.stack([codes & 15, codes >> 4], dim=-1).flatten()[: math.prod(shape)]
    return codes.reshape(shape)


def packed(moment: StoredMoment, codes: Tensor) -> Tensor:
    """The reverse."""
    if not moment.is_packed:
        return codes
    pairs = torch.nn.functional.pad(codes.flatten(), (0, codes.numel() % 2)).view(-1, 2)
    return (pairs[:, 0] | pairs[:, 1] << 4).view(moment.outline(codes.shape)[moment.values_key][0])


def kept_scales(scales: Tensor, cuts: Cuts, box: Box) -> Tensor | None:
    """The scales of `box`, if each of its blocks lies in one that was written under `cuts`."""
    runs = []
    for cell, place, shared in _overlaps(cuts, box):
        first, skipped = divmod(_offset(shared, cell), BLOCK_SIZE)
        if cell[1:] != box[1:] or skipped or _offset(shared, box) % BLOCK_SIZE:
            return None
        runs.append(scales[place][first : first + block_count(volume(shared))])
    return runs[0] if len(runs) == 1 else torch.cat([scales[:0], *runs])


def decoded(
    op: str, moment: StoredMoment, codes: Tensor, scales: Tensor, cuts: Cuts, box: Box
) -> Tensor:
    """What the unpacked codes of `box` stand for, given all the scales of these `cuts`."""
    values = scales.new_empty(codes.shape)
    for cell, place, shared in _overlaps(cuts, box):
        # The old shard's rows, from the start of a block, with zeros for other ranks' codes.
        rows = (shared[0], *cell[1:])
        first, skipped = divmod(_offset(shared, cell), BLOCK_SIZE)
        run, shape = codes.new_zeros(skipped + volume(rows)), [len(each) for each in rows]
        part(run[skipped:].view(shape), shared, rows).copy_(part(codes, shared, box))
        state = {
            moment.values_key: packed(moment, run),
            moment.scales_key: scales[place][first : first + block_count(len(run))],
        }
        floats = moment.decode(op, state, run.shape)[skipped:].view(shape)
        part(values, shared, box).copy_(part(floats, shared, rows))
    return values


def _overlaps(cuts: Cuts, box: Box) -> Iterator[tuple[Box, slice, Box]]:
    """The `cells` that meet `box`, each with what they share."""
    for cell, place in cells(cuts):
        pairs = zip(cell, box, strict=True)
        shared = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
        if volume(shared):
            yield cell, place, shared


def _offset(inner: Box, outer: Box) -> int:
    """The number of elements of `outer` before the first row of `inner`."""
    return (inner[0].start - outer[0].start) * volume(outer[1:])
