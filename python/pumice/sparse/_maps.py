"""Neighbour maps: which input row meets which output row, at each tap of a window."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from pumice import _C
from pumice._tracing import refuse_tracing
from pumice.sparse import _formulas
from pumice.sparse._recorded import (
    AnySites,
    RecordedSites,
    agreed,
    current,
    holds,
    is_recording,
    shapes_differ,
    sites_of,
)
from pumice.sparse._sites import Sites, Spread, outside_graph
from pumice.sparse._streams import StreamGuard
from pumice.sparse._window import Window

__all__ = [
    "Algorithm",
    "NeighbourMap",
    "Route",
    "Window",
    "check_algorithm",
    "inverse_map",
    "strided_map",
    "submanifold_map",
    "transposed_map",
]

Algorithm = Literal["pair_lists", "implicit_gemm", "split_implicit_gemm"]
_SAME, _TO_COARSE, _TO_FINE = range(3)


def check_algorithm(op: str, algorithm: Algorithm | None) -> None:
    if algorithm is not None and algorithm not in get_args(Algorithm):
        raise ValueError(
            f"{op}: expected algorithm to be None or one of {get_args(Algorithm)}, "
            f"got {algorithm!r}"
        )


class Route(NamedTuple):
    """What one algorithm reads to compute the rows of one side of a map.

    Attributes:
        tables: For successive runs of taps, int32 [taps, rows]: the other side's row, or -1.
        orders: For each table, the row that each column belongs to. None means its own number.
        mirrored: Whether the tables list the taps backwards.
        implicit: Whether the columns are sorted by mask, for the implicit GEMM.
    """

    tables: list[Tensor]
    orders: list[Tensor | None]
    mirrored: bool = False
    implicit: bool = False


class _Links:
    """The pairs between a coarse and a fine set of sites. Each route is made on first use."""

    def __init__(self, coarse: Sites, fine: Sites, window: Window, symmetric: bool = False) -> None:
        table = coarse.indices.new_empty((window.taps, len(coarse)))
        refuse_tracing("pumice.sparse")
        _C.sparse_link(coarse.arguments(), fine.arguments(), window, symmetric, table)
        self._fine_rows = len(fine)
        self._symmetric = symmetric
        self._routes: dict[tuple[bool, Algorithm], Route] = {
            (False, "pair_lists"): Route([table], [coarse.order])
        }
        self.route(False, "pair_lists")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_guards"}

    def route(self, to_fine: bool, algorithm: Algorithm) -> Route:
        key = to_fine, algorithm
        if key not in self._guards:
            route = self._routes.get(key) or self._make_route(*key)
            self._guards[key] = StreamGuard(*route.tables, *route.orders)
            self._routes[key] = route
        self._guards[key].before_reading()
        return self._routes[key]

    @cached_property
    def _guards(self) -> dict[tuple[bool, Algorithm], StreamGuard]:
        return {}

    def _make_route(self, to_fine: bool, algorithm: Algorithm) -> Route:
        if to_fine and self._symmetric:
            return self.route(False, algorithm)._replace(mirrored=True)
        refuse_tracing("pumice.sparse")
        if algorithm == "pair_lists":
            (table,), (order,), *_ = self.route(False, algorithm)
            reverse = table.new_empty((len(table), self._fine_rows))
            _C.sparse_reverse(table, order, reverse)
            return Route([reverse], [None])
        (table,), (order,), *_ = self.route(to_fine, "pair_lists")
        route = Route([], [], implicit=True)
        for part in table.chunk(2 if algorithm == "split_implicit_gemm" else 1):
            route.tables.append(torch.empty_like(part))
            route.orders.append(part.new_empty(part.shape[1]))
            _C.sparse_sort_by_mask(part, order, route.tables[-1], route.orders[-1])
        return route


class NeighbourMap(NamedTuple):
    """At each tap, a row of either side has at most one partner.

    A map that a graph records has no links. Its operators find those when they run.
    """

    input: AnySites
    output: AnySites
    window: Window
    links: _Links | None
    to_fine: bool

    def inverted(self) -> "NeighbourMap":
        return NeighbourMap(self.output, self.input, self.window, self.links, not self.to_fine)

    def route(self, algorithm: Algorithm) -> Route:
        if self.links is None:
            return map_from(*self.operands()).route(algorithm)
        return self.links.route(self.to_fine, algorithm)

    def is_recorded(self) -> bool:
        return self.links is None or is_recording()

    def operands(self) -> tuple[Tensor, Tensor, list[int]]:
        """How an operator takes it: the cells of either side, and the geometry."""
        kind = _TO_FINE if self.to_fine else _SAME if self.input is self.output else _TO_COARSE
        geometry = [kind, *self.input.grid, *self.output.grid, *self.window.flat()]
        return self.input.indices, self.output.indices, geometry

    @outside_graph
    def sources(self) -> Tensor:
        """int32 [taps, output rows]: the input row, or -1. Do not write to it."""
        (table,), (order,), mirrored, _ = self.route("pair_lists")
        if order is not None:
            table = torch.empty_like(table).index_copy_(1, order.long(), table)
        return table.flip(0) if mirrored else table

    def targets(self) -> Tensor:
        """int32 [taps, input rows]: the output row, or -1. Do not write to it."""
        return self.inverted().sources()


def submanifold_map(sites: AnySites, window: Window) -> NeighbourMap:
    """The outputs are the input's rows. Only the window's kernel and dilation count."""
    sites, window = current(sites), window.centred("submanifold_conv")
    links = _submanifold_links(sites, window) if isinstance(sites, Sites) else None
    return NeighbourMap(sites, sites, window, links, to_fine=False)


def strided_map(sites: AnySites, window: Window) -> NeighbourMap:
    """The outputs are the cells whose window holds an input, sorted."""
    return _spreading_map(sites, Spread(window, False, window.coarse_shape(sites.spatial_shape)))


def transposed_map(
    sites: AnySites, window: Window, output_shape: Sequence[int] | None = None
) -> NeighbourMap:
    """The outputs are the cells in the window of an input, sorted."""
    shape = window.fine_shape(sites.spatial_shape) if output_shape is None else tuple(output_shape)
    return _spreading_map(sites, Spread(window, True, shape))


def inverse_map(coarse: AnySites, fine: AnySites, window: Window) -> NeighbourMap:
    """A transposed map whose outputs are given. It reuses the map that led from them, if any."""
    expected = [fine.batch_size, *window.coarse_shape(fine.spatial_shape)]
    if shapes_differ(coarse.grid, expected):
        raise ValueError(
            f"inverse_conv: expected input to have the batch size and shape {expected}, "
            f"which this window makes of {fine.grid}, got {coarse.grid}"
        )
    coarse, fine = current(coarse), current(fine)
    if isinstance(coarse, Sites) and isinstance(fine, Sites):
        return NeighbourMap(coarse, fine, window, _links_between(coarse, fine, window), True)
    return NeighbourMap(RecordedSites.of(coarse), RecordedSites.of(fine), window, None, True)


def way_back(map: NeighbourMap, sites: AnySites, message: str) -> NeighbourMap:
    """The inverted map, for features on `sites`. Raises `message` unless those are its output."""
    input = agreed(sites, map.output, message)
    if input is None:
        raise ValueError(message)
    if isinstance(input, Sites):
        return map.inverted()
    return NeighbourMap(input, RecordedSites.of(map.input), map.window, None, not map.to_fine)


@outside_graph
def map_from(input: Tensor, output: Tensor, geometry: list[int]) -> NeighbourMap:
    """For an operator that is running, from `NeighbourMap.operands`."""
    kind, input_grid, output_grid, window = _parts(geometry)
    source = sites_of(input, input_grid)
    if kind == _SAME:
        return NeighbourMap(source, source, window, _submanifold_links(source, window), False)
    target = sites_of(output, output_grid)
    coarse, fine = (source, target) if kind == _TO_FINE else (target, source)
    links = _links_between(coarse, fine, window)
    return NeighbourMap(source, target, window, links, kind == _TO_FINE)


def table_from(input: Tensor, output: Tensor, geometry: list[int]) -> Tensor:
    """For a formula, from `NeighbourMap.operands`."""
    kind, input_grid, output_grid, window = _parts(geometry)
    return _formulas.table(input, output, input_grid, output_grid, window, kind == _TO_FINE)


def _parts(geometry: list[int]) -> tuple[int, list[int], list[int], Window]:
    """The kind, the input's and the output's grid, and the window."""
    size = (len(geometry) + 3) // 6
    grids, window = geometry[1 : 1 + 2 * size], Window.from_flat(geometry[1 + 2 * size :])
    return geometry[0], grids[:size], grids[size:], window


def _spreading_map(sites: AnySites, spread: Spread) -> NeighbourMap:
    window, transposed, shape = spread
    if not all(holds(size >= 1) for size in shape):
        raise ValueError(
            f"sparse map: expected an output of at least one cell an axis, got {list(shape)} "
            f"from spatial_shape {list(sites.spatial_shape)} and {window}"
        )
    sites = current(sites)
    if isinstance(sites, RecordedSites):
        return NeighbourMap(sites, sites.reached_by(spread), window, None, transposed)
    output, links = _spread_links(sites, spread)
    return NeighbourMap(sites, output, window, links, transposed)


@outside_graph
def _submanifold_links(sites: Sites, window: Window) -> _Links:
    key = ("submanifold", window)
    if key not in sites.maps:
        sites.maps[key] = _Links(sites, sites, window, symmetric=True)
    links: _Links = sites.maps[key]
    return links


@outside_graph
def _spread_links(sites: Sites, spread: Spread) -> tuple[Sites, _Links]:
    output, key = sites.reached_by(spread), ("links", spread)
    if key not in sites.maps:
        coarse, fine = (sites, output) if spread.transposed else (output, sites)
        sites.maps[key] = _Links(coarse, fine, spread.window)
    return output, sites.maps[key]


@outside_graph
def _links_between(coarse: Sites, fine: Sites, window: Window) -> _Links:
    """Those of the layer that led from one to the other, or else new ones."""
    up, down = Spread(window, True, fine.spatial_shape), Spread(window, False, coarse.spatial_shape)
    if coarse.maps.get(up) is fine:
        return _spread_links(coarse, up)[1]
    if down in fine.maps and fine.maps[down].same_as(coarse):
        return _spread_links(fine, down)[1]
    return _Links(coarse, fine, window)
