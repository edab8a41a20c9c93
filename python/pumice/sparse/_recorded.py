"""What stands for sites while torch.compile or torch.export records a graph.

A graph holds only tensors, so there a set of sites is a private copy of its indices, which we call
its cells. When a compiled graph runs, each operator looks up the `Sites` of the cells that it is
given, and so uses the maps of eager mode. Where that fails, as for a tensor that was offloaded and
brought back, the maps are made again. An exported graph computes them by `_formulas.py` instead.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pumice._op import register
from pumice._torch import is_exporting, is_whole_graph, new_unknown_size
from pumice.sparse import _formulas
from pumice.sparse._sites import Sites, Spread, checked_grid, is_on_device
from pumice.sparse._window import Window

# Sites that a graph made live as long as the memory of their cells.
_owned: "WeakKeyDictionary[Any, Sites]" = WeakKeyDictionary()


def is_recording() -> bool:
    return is_dynamo_compiling() or is_exporting()


def holds(condition: Any) -> bool:
    """Tests a condition on sizes. If a graph cannot know them yet, it asserts the condition."""
    if not is_recording():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_true  # It imports SymPy.

    if not guard_or_true(condition):
        return False
    torch._check(condition)
    return True


def differ(first: Any, second: Any) -> bool:
    return not holds(first == second)


def shapes_differ(shape: Sequence[int], expected: Sequence[int]) -> bool:
    if not is_recording():
        return list(shape) != list(expected)
    return len(shape) != len(expected) or any(map(differ, shape, expected))


class RecordedSites:
    """Has those parts of `Sites` that a layer uses."""

    def __init__(self, cells: Tensor, spatial_shape: Sequence[int], batch_size: int) -> None:
        self.indices, self.spatial_shape, self.batch_size = cells, tuple(spatial_shape), batch_size

    @staticmethod
    def of(sites: "AnySites") -> "RecordedSites":
        if isinstance(sites, RecordedSites):
            return sites
        return RecordedSites(sites.indices, sites.spatial_shape, sites.batch_size)

    @staticmethod
    def index(
        indices: Tensor,
        spatial_shape: Sequence[int],
        batch_size: Any,
        allow_duplicates: bool,
        likely: "AnySites | None" = None,
    ) -> "RecordedSites":
        """The sites of a user's indices. If they equal `likely`, they keep its maps."""
        grid = recorded_grid(indices, spatial_shape, batch_size)
        if is_exporting():
            cells = _formulas.admit(indices, grid, allow_duplicates)
        else:
            # Real sites are found by the address of `indices`.
            known = likely.indices if isinstance(likely, RecordedSites) else None
            cells = _index(indices, known, grid, allow_duplicates)
        return RecordedSites(cells, grid[1:], grid[0])

    def __len__(self) -> int:
        return self.rows

    @property
    def rows(self) -> int:
        return self.indices.shape[0]

    @property
    def grid(self) -> list[int]:
        return [self.batch_size, *self.spatial_shape]

    def real(self, indices: Tensor | None = None) -> Sites:
        """For a sparse tensor that has left its graph, perhaps with `indices` for the user."""
        sites = sites_of(self.indices, self.grid)
        if indices is not None and is_on_device(self.indices) and sites.equals(indices, self.grid):
            sites.remember(indices)
        return sites

    def reached_by(self, spread: Spread) -> "RecordedSites":
        window, transposed, shape = spread
        output = [self.batch_size, *shape]
        if is_exporting():
            cells = _formulas.reach(self.indices, self.grid, window, transposed, output)
        else:
            least = least_rows()
            cells = _reach(self.indices, self.grid, window.flat(), transposed, output, least)
        return RecordedSites(promised(cells), shape, self.batch_size)

    def copy_of_indices(self) -> Tensor:
        if is_exporting():
            return _formulas.copy_for_user(self.indices, self.grid)
        return self.indices.clone()

    def hand_on(self, indices: Tensor) -> Tensor:
        return indices


AnySites = Sites | RecordedSites


def current(sites: AnySites) -> AnySites:
    """The form that suits the present mode."""
    if is_recording():
        return RecordedSites.of(sites)
    return sites if isinstance(sites, Sites) else sites.real()


def agreed(sites: AnySites, other: AnySites, message: str) -> AnySites | None:
    """`sites`, or None unless they equal `other`. What a graph cannot tell yet, it checks when it
    computes the sites that are returned, and then raises `message`."""
    if not is_recording() and isinstance(sites, Sites) and isinstance(other, Sites):
        return sites if sites.same_as(other) else None
    if shapes_differ([sites.indices.shape[0], *sites.grid], [other.indices.shape[0], *other.grid]):
        return None
    cells = (_formulas.agreed if is_exporting() else _agreed)(sites.indices, other.indices, message)
    return RecordedSites(cells, sites.spatial_shape, sites.batch_size)


def recorded_grid(indices: Tensor, spatial_shape: Sequence[int], batch_size: Any) -> list[int]:
    """Checks what a graph can know of a user's indices before it runs."""
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
        received = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
        raise ValueError(f"SparseTensor: expected indices to be int32 or int64, got {received}")
    grid = [_size(each) for each in (batch_size, *spatial_shape)]
    if indices.ndim != 2 or indices.shape[1] != len(grid):
        raise ValueError(
            f"SparseTensor: expected indices to be of shape [rows, {len(grid)}], a batch index and "
            f"then a coordinate for each axis, got {list(indices.shape)}"
        )
    return grid


def least_rows() -> int:
    """How many rows a graph may take for granted in a result whose size depends on the data.

    torch's BatchNorm asks whether it has no row, and in training whether it has one. A graph that
    may break does so at that question. One that may not must know the answer beforehand.
    """
    if is_exporting():
        return 1
    if not (is_dynamo_compiling() and is_whole_graph()):
        return 0
    return 2 if torch.is_grad_enabled() else 1


def promised(result: Tensor) -> Tensor:
    if is_recording():
        from torch.fx.experimental.symbolic_shapes import guard_or_false

        if not guard_or_false(result.shape[0] == 0):
            torch._check(result.shape[0] >= least_rows())
    return result


def unknown_rows(source: Tensor, columns: int) -> Tensor:
    """For an operator that only allocates: int32 rows whose number depends on those of `source`."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    rows = 0 if statically_known_true(source.shape[0] == 0) else new_unknown_size()
    return source.new_empty((rows, columns), dtype=torch.int32)


def cells_for_graph(sites: Sites, least: int = 0, source_rows: int = 0) -> Tensor:
    """A new tensor, since a compiled graph reuses the memory of what an operator returns."""
    if source_rows and len(sites) < least:
        raise ValueError(
            f"pumice.sparse: expected at least {least} occupied cells at each level of a network "
            f"that is compiled as one graph, got {len(sites)}; compile it without fullgraph=True"
        )
    sites.before_reading()
    cells = sites.indices.clone()
    _owned[cells.untyped_storage()] = sites
    return cells


def sites_of(cells: Tensor, grid: Sequence[int]) -> Sites:
    """For an operator that is running. Nothing writes to cells, so a device need not be awaited."""
    sites = _owned.get(cells.untyped_storage())
    if sites is None:
        sites = Sites.last_seen_at(cells)
        if sites is not None and sites.indices.data_ptr() != cells.data_ptr():
            sites = None
    if sites is None or not sites.were_copied_to(cells, grid):
        sites = _owned[cells.untyped_storage()] = Sites.index(cells, grid[1:], grid[0], True)
    sites.before_reading()
    return sites


def _size(size: Any) -> Any:
    if isinstance(size, int | torch.SymInt):
        return size
    return size.item() if isinstance(size, Tensor) else checked_grid((), size)[1]


def _index_kernel(
    indices: Tensor, likely: Tensor | None, grid: list[int], allow_duplicates: bool, *, run: bool
) -> tuple[Tensor]:
    if not run:
        return (indices.new_empty(indices.shape, dtype=torch.int32),)
    # A graph's writes do not count in a tensor's version, so only the contents can tell.
    candidates = [Sites.last_seen_at(indices)]
    if likely is not None:
        candidates[:0] = _owned.get(likely.untyped_storage()), Sites.last_seen_at(likely)
    for sites in dict.fromkeys(candidates):
        if sites is None or (sites.duplicates and not allow_duplicates):
            continue
        if sites.equals(indices, grid):
            return (cells_for_graph(sites),)
    return (cells_for_graph(Sites.index(indices, grid[1:], grid[0], allow_duplicates)),)


def _reach_kernel(
    cells: Tensor,
    grid: list[int],
    window: list[int],
    transposed: bool,
    output_grid: list[int],
    least: int,
    *,
    run: bool,
) -> tuple[Tensor]:
    if not run:
        return (unknown_rows(cells, len(grid)),)
    spread = Spread(Window.from_flat(window), transposed, tuple(output_grid[1:]))
    return (cells_for_graph(sites_of(cells, grid).reached_by(spread), least, len(cells)),)


def _agreed_kernel(cells: Tensor, other: Tensor, message: str, *, run: bool) -> tuple[Tensor]:
    if not run:
        return (torch.empty_like(cells),)
    sites, others = (_owned.get(each.untyped_storage()) for each in (cells, other))
    if (sites is None or sites is not others) and not torch.equal(cells, other):
        raise ValueError(message)
    return (cells.clone() if sites is None else cells_for_graph(sites),)


_index = register("sparse_index", _index_kernel, capturable=False)
_reach = register("sparse_reach", _reach_kernel, capturable=False)
_agreed = register("sparse_agreed", _agreed_kernel, capturable=False)
