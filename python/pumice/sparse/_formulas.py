"""The sparse operators in torch's own operations, for graphs that must run without Pumice.

Every operation here has a standard ONNX operator that onnxruntime runs on the CPU. Maps come from
sorting, since ONNX has neither a hash table nor a binary search, so no tensor grows with the grid.
Keys are added up column by column, because a runtime may sum integers as floats.

A table is int64 [rows, taps]: one more than the neighbour's row, or 0 where there is none.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import embedding

from pumice._torch import STAND_INS, assert_on_device
from pumice.sparse._window import Window

_Result = TypeVar("_Result")
# The batch size, then the spatial shape.
Grid = Sequence[int]

# A layer gathers this many numbers a row at a time, which bounds its memory.
_GATHERED = 512
_MOST_CELLS = 2**62
_NO_KEY = -_MOST_CELLS


class _Occupied(NamedTuple):
    """The distinct cells of some rows, sorted. Rows that are so already need no translation."""

    keys: Tensor
    columns: Sequence[Tensor]
    first_row: Tensor | None = None
    cell_of_row: Tensor | None = None


def admit(indices: Tensor, grid: Grid, allow_duplicates: bool) -> Tensor:
    """A checked int32 copy of a user's indices."""

    def checked() -> Tensor:
        columns = zip(indices.long().unbind(1), grid, strict=True)
        inside = torch.stack([_inside(*each) for each in columns])
        cells = _unless(~inside, "SparseTensor: expected indices inside the grid", indices).int()
        if allow_duplicates:
            return cells
        keys, columns_of_cells, first_row, cell_of_row = _occupied(cells, grid)
        assert first_row is not None
        assert cell_of_row is not None
        repeated = first_row.index_select(0, cell_of_row) != _numbers(indices)
        zero = _unless(repeated, "SparseTensor: expected indices to be distinct", keys.new_zeros(1))
        cells, occupied = (
            cells + zero.int(),
            _Occupied(keys, columns_of_cells, first_row + zero, cell_of_row),
        )
        _once(cells, ("occupied", grid), lambda: occupied)
        return cells

    return _once(indices, ("admitted", grid, allow_duplicates), checked)


def copy_for_user(cells: Tensor, grid: Grid) -> Tensor:
    """A copy that `admit` knows, until it is changed."""
    copy = cells.clone()
    _once(copy, ("admitted", grid, True), lambda: cells)
    if _occupied(cells, grid).first_row is None:
        _once(copy, ("admitted", grid, False), lambda: cells)
    return copy


def agreed(cells: Tensor, other: Tensor, message: str) -> Tensor:
    if cells is other:
        return cells
    torch._check(cells.shape[0] == other.shape[0])
    return _unless(cells != other, message, cells)


def depending_on(features: Tensor, cells: Tensor) -> Tensor:
    """The same values, which a graph cannot compute without the cells and their checks."""
    return features.where(cells[:, :1] >= 0, 0)


def distinct(indices: Tensor, grid: Grid) -> tuple[Tensor, Tensor, Tensor]:
    """As `Sites.distinct`, but with cells for sites."""
    cells = admit(indices, grid, True)
    occupied = _occupied(cells, grid)
    assert occupied.first_row is not None
    first_rows = _rows(occupied, occupied.first_row)
    is_first = first_rows == _numbers(indices)
    kept, places = _places(is_first), is_first.long().cumsum(0) - 1
    return cells.index_select(0, kept), kept, places.index_select(0, first_rows)


def reach(cells: Tensor, grid: Grid, window: Window, transposed: bool, output: Grid) -> Tensor:
    """The sorted cells that a strided or transposed layer gives."""

    def reached() -> Tensor:
        batch, *columns = _occupied(cells, grid).columns
        keys, inside = batch[None], None
        for column, size, k, s, p, d in zip(columns, output[1:], *window, strict=True):
            if transposed:
                at = column * s + (_numbers(cells, k)[:, None] * d - p)
                valid = _inside(at, size)
            elif d == 1:
                # The last window that starts before the cell, and the few that may also hold it.
                at = (column + p) // s - _numbers(cells, (k + s - 1) // s)[:, None]
                valid = _inside(at, size) & (at * s + (k - p) > column)
            else:
                starts = column - (_numbers(cells, k)[:, None] * d - p)
                at = starts // s
                valid = _inside(at, size) & (at * s == starts)
            keys = (keys[:, None] * size + at).flatten(0, 1)
            inside = valid if inside is None else (inside[:, None] & valid).flatten(0, 1)
        assert inside is not None
        ordered = keys.flatten().index_select(0, _places(inside.flatten())).sort().values
        return _cells_of(ordered.index_select(0, _places(_starts(ordered))), output)

    return _once(cells, ("reach", grid, window, transposed, output), reached)


def voxels(
    points: Tensor, batch: Tensor | None, origin: Sequence[float], size: Sequence[float], grid: Grid
) -> tuple[Tensor, Tensor]:
    """The sorted cells that hold a point, and each point's row among them or -1."""
    keys = points.new_zeros(points.shape[0], dtype=torch.int64) if batch is None else batch
    keys = _unless(~_inside(keys, grid[0]), "voxelize: batch is out of range", keys)
    places = ((points - points.new_tensor(origin)) / points.new_tensor(size)).floor()
    inside = torch.ones_like(keys, dtype=torch.bool)
    for column, cells in zip(places.double().unbind(1), grid[1:], strict=True):
        inside = inside & _inside(column, cells)
        keys = keys * cells + column.where(inside, 0).long()
    ordered, order = (keys * inside.long() - (~inside).long()).sort()
    starts = _starts(ordered)
    found = _cells_of(ordered.index_select(0, _places(starts)), grid)
    return found, order.scatter(0, order, starts.long().cumsum(0) - 1).int()


def table(
    input: Tensor,
    output: Tensor,
    input_grid: Grid,
    output_grid: Grid,
    window: Window,
    to_fine: bool,
) -> Tensor:
    """The input rows that each output row meets. The first row of a cell stands for it."""
    sides = [(input, input_grid), (output, output_grid)]
    (coarse, coarse_grid), (fine, fine_grid) = sides if to_fine else sides[::-1]

    def translated() -> Tensor:
        source, target = _occupied(input, input_grid), _occupied(output, output_grid)
        first, second = (source, target) if to_fine else (target, source)
        name = ("links", coarse_grid, fine_grid, window)
        links = _once(fine, name, lambda: _link(first, second, fine_grid, window), coarse)
        if to_fine:
            # Pairs that do not exist all land in the first column.
            numbers = (_numbers(source.keys) + 1).expand_as(links)
            reverse = links.new_zeros((window.taps, target.keys.shape[0] + 1))
            links = reverse.scatter(1, links, numbers)[:, 1:]
        if source.first_row is not None:
            links = _after(0, source.first_row + 1).gather(0, links.flatten()).view(links.shape)
        return _rows(target, links.T)

    return _once(output, ("table", input_grid, output_grid, window, to_fine), translated, input)


def convolve(features: Tensor, weight: Tensor, bias: Tensor | None, table: Tensor) -> Tensor:
    """`weight` is [groups, outputs a group, taps, inputs a group]."""
    groups, _, _, inputs = weight.shape
    rows = _after(0, _as(features, torch.float32))
    matrices = _as(weight, torch.float32).permute(0, 2, 3, 1)
    total = None if bias is None else _as(bias, torch.float32)
    for taps in _runs(table, features):
        gathered, matrix = embedding(table[:, taps], rows), matrices[:, taps].flatten(1, 2)
        if groups == 1:
            term = gathered.flatten(1) @ matrix[0]
        else:
            grouped = gathered.unflatten(2, (groups, inputs)).permute(2, 0, 1, 3).flatten(2)
            term = (grouped @ matrix).transpose(0, 1).flatten(1)
        total = term if total is None else total + term
    assert total is not None
    return _as(total, features.dtype)


def pool_windows(features: Tensor, table: Tensor, reduction: str) -> Tensor:
    rows = _as(features, torch.float32)
    if reduction == "max_or_zero":
        rows = rows.where(rows > 0, 0)
    rows = _after(-math.inf if reduction == "max" else 0, rows)
    total = None
    for taps in _runs(table, features):
        gathered = embedding(table[:, taps], rows)
        if reduction in ("sum", "mean"):
            total = gathered.sum(1) if total is None else total + gathered.sum(1)
        else:
            total = gathered.amax(1) if total is None else total.maximum(gathered.amax(1))
    assert total is not None
    if reduction == "mean":
        total = total / (table > 0).float().sum(1, keepdim=True)
    return _as(total, features.dtype)


def pool_groups(features: Tensor, group_of_row: Tensor, groups: int, reduction: str) -> Tensor:
    """A row of group -1 is left out, and an empty group gives zero."""
    rows, places = _as(features, torch.float32), group_of_row.long()[:, None] + 1
    counts = rows.new_zeros((groups + 1, 1)).scatter_add(0, places, torch.ones_like(places).float())
    total = rows.new_zeros((groups + 1, rows.shape[1]))
    if reduction == "max":
        total = (total - math.inf).scatter_reduce(0, places.expand_as(rows), rows, "amax")
        total = total.where(counts > 0, 0)
    else:
        total = total.scatter_add(0, places.expand_as(rows), rows)
    if reduction == "mean":
        total = total / counts.clamp(min=1)
    return total[1:].to(features.dtype)


def repeat_rows(rows: Tensor, chosen: Tensor, fill: float) -> Tensor:
    places = _unless(chosen < -1, "devoxelize: expected voxel_of_point of at least -1", chosen + 1)
    return _after(fill, rows).index_select(0, places.long())


def to_dense(features: Tensor, cells: Tensor, grid: Grid, channels_first: bool) -> Tensor:
    occupied = _occupied(cells, grid)
    if occupied.first_row is not None:
        features = features.index_select(0, occupied.first_row)
    channels = features.shape[1]
    dense = features.new_zeros((math.prod(grid), channels)).index_put((occupied.keys,), features)
    dense = dense.view(*grid, channels)
    return dense.movedim(-1, 1).contiguous() if channels_first else dense


def active_cells(dense: Tensor) -> Tensor:
    """The sorted cells of [batch, *cells, channels] that have a channel other than zero."""
    return _cells_of(_places((dense != 0).any(-1).flatten()), dense.shape[:-1])


def _check_volume(grid: Grid) -> None:
    """`_count_below` needs one bit of a key."""
    if all(isinstance(each, int) for each in grid) and math.prod(grid) >= _MOST_CELLS:
        raise ValueError(
            "pumice.sparse: expected a grid of fewer than 2^62 cells to export, with the margins "
            f"that its kernels reach, got {list(grid)}"
        )


def _once(
    tensor: Tensor, name: tuple[Any, ...], make: Callable[[], _Result], other: Tensor | None = None
) -> _Result:
    """Lets the layers of an export share what follows from the contents of one or two tensors.

    Nothing is kept on a real tensor, which outlives the export, or under strict export.
    """
    if is_dynamo_compiling() or not isinstance(tensor, STAND_INS):
        return make()
    known = vars(tensor).setdefault("_pumice_derived", {})
    # As text, since a symbolic size has no hash.
    text = repr([list(each) if isinstance(each, tuple) else each for each in name])
    key = tensor._version, id(other), text
    if key not in known:
        known[key] = make(), other  # So that the id stays its own.
    result: _Result = known[key][0]
    return result


def _unless(faults: Tensor, message: str, value: Tensor) -> Tensor:
    """ONNX has no assertions, so there a fault is a Gather out of bounds."""
    count = faults.long().sum()
    assert_on_device(count == 0, message)
    return value + value.new_zeros(1).index_select(0, count[None])


def _occupied(indices: Tensor, grid: Grid) -> _Occupied:
    def sort() -> _Occupied:
        _check_volume(grid)
        wide = indices.long()
        ordered, order = _keys(wide.unbind(1), grid).sort()
        starts = _starts(ordered)
        places, cell_of_place = _places(starts), starts.long().cumsum(0) - 1
        # The sort need not be stable.
        first_row = order.index_select(0, places).scatter_reduce(0, cell_of_place, order, "amin")
        return _Occupied(
            ordered.index_select(0, places),
            wide.index_select(0, first_row).unbind(1),
            first_row,
            order.scatter(0, order, cell_of_place),
        )

    return _once(indices, ("occupied", grid), sort)


def _cells_of(keys: Tensor, grid: Grid) -> Tensor:
    """The indices of keys that ascend strictly."""
    _check_volume(grid)
    columns = [keys]
    for size in reversed(grid[1:]):
        rest = columns[0] // size
        columns = [rest, columns[0] - rest * size, *columns[1:]]
    cells = torch.stack(columns, 1).int()
    _once(cells, ("occupied", grid), lambda: _Occupied(keys, columns))
    return cells


def _link(coarse: _Occupied, fine: _Occupied, grid: Grid, window: Window) -> Tensor:
    """[taps, coarse cells]: one more than the number of the fine cell, or 0."""
    # In this wider grid, a tap that falls outside has the key of no cell.
    wide = [grid[0], *(n + 2 * p + k * d for n, k, _, p, d in zip(grid[1:], *window, strict=True))]
    _check_volume(wide)
    batch, *columns = coarse.columns
    scaled = [each if s == 1 else each * s for each, s in zip(columns, window.stride, strict=True)]
    keys = _keys(fine.columns, wide)
    is_same = coarse.keys is fine.keys and max(window.stride) == 1
    corners = keys if is_same else _keys([batch, *scaled], wide)
    # Adjacent cells of the last axis have successive keys, so one search serves a run of taps.
    run = window.kernel[-1] if window.dilation[-1] == 1 else 1
    shifts = [0]
    for size, k, _, p, d in zip(wide[1:], *window, strict=True):
        shifts = [shift * size + tap * d - p for shift in shifts for tap in range(k)]
    sought = corners + torch.tensor(shifts[::run], device=keys.device)[:, None]
    place, sought = _count_below(keys, sought.flatten()), sought.flatten()
    keys = torch.cat([keys, keys.new_full((1,), _NO_KEY)])
    links = []
    for step in range(run):
        # GatherElements, which onnxruntime runs faster than a Gather of single numbers.
        found = (keys.gather(0, place) == sought + step).long()
        place = place + found
        links.append(place * found)
    by_step = torch.stack(links).view(run, window.taps // run, batch.shape[0])
    return by_step.transpose(0, 1).flatten(0, 1)


def _keys(columns: Sequence[Tensor], grid: Grid) -> Tensor:
    keys = columns[0]
    for column, size in zip(columns[1:], grid[1:], strict=True):
        keys = keys * size + column
    return keys


def _count_below(keys: Tensor, sought: Tensor) -> Tensor:
    """`torch.searchsorted`. The lowest bit puts what is sought before an equal key."""
    order = torch.cat([sought * 2, keys * 2 + 1]).sort().indices
    count = sought.shape[0]
    return order.scatter(0, order, (order >= count).long().cumsum(0))[:count]


def _places(mask: Tensor) -> Tensor:
    places = mask.nonzero()[:, 0]
    # Otherwise the exporter would write a bound that 64 bits cannot hold.
    torch._check(places.shape[0] < 2**40)
    return places


def _inside(at: Tensor, size: int) -> Tensor:
    return (at >= 0) & (at < size)


def _starts(ordered: Tensor) -> Tensor:
    """Where a key differs from the one before it. A key of -1 starts nothing."""
    return ordered != _after(-1, ordered)[:-1]


def _rows(occupied: _Occupied, of_cells: Tensor) -> Tensor:
    places = occupied.cell_of_row
    return of_cells if places is None else of_cells.index_select(0, places)


def _runs(table: Tensor, features: Tensor) -> list[slice]:
    taps = table.shape[1]
    length = math.ceil(taps / math.ceil(taps * max(features.shape[1], 1) / _GATHERED))
    return [slice(first, first + length) for first in range(0, taps, length)]


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """An export records even a cast that does nothing, and its time grows with the nodes."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _after(filler: float, rows: Tensor) -> Tensor:
    return torch.cat([rows.new_full((1, *rows.shape[1:]), filler), rows])


def _numbers(like: Tensor, count: int | None = None) -> Tensor:
    return torch.arange(like.shape[0] if count is None else count, device=like.device)
