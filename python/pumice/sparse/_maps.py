"""Neighbour maps: which input row meets which output row, at each tap of a window."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from pumice import _C
from pumice._tracing import refuse_tracing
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
    """At each tap, a row of either side has at most one partner."""

    input: Sites
    output: Sites
    window: Window
    links: _Links
    to_fine: bool

    def inverted(self) -> "NeighbourMap":
        return NeighbourMap(self.output, self.input, self.window, self.links, not self.to_fine)

    def route(self, algorithm: Algorithm) -> Route:
        return self.links.route(self.to_fine, algorithm)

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


@outside_graph
def submanifold_map(sites: Sites, window: Window) -> NeighbourMap:
    """The outputs are the input's rows. Only the window's kernel and dilation count."""
    window = window.centred("submanifold_conv")
    key = ("submanifold", window)
    if key not in sites.maps:
        sites.maps[key] = _Links(sites, sites, window, symmetric=True)
    return NeighbourMap(sites, sites, window, sites.maps[key], to_fine=False)


@outside_graph
def strided_map(sites: Sites, window: Window) -> NeighbourMap:
    """The outputs are the cells whose window holds an input, sorted."""
    key = ("strided", window)
    if key not in sites.maps:
        output = _spread(sites, window, window.coarse_shape(sites.spatial_shape), transposed=False)
        sites.maps[key] = output, _Links(output, sites, window)
    output, links = sites.maps[key]
    return NeighbourMap(sites, output, window, links, to_fine=False)


@outside_graph
def transposed_map(
    sites: Sites, window: Window, output_shape: Sequence[int] | None = None
) -> NeighbourMap:
    """The outputs are the cells in the window of an input, sorted."""
    shape = window.fine_shape(sites.spatial_shape) if output_shape is None else tuple(output_shape)
    key = ("transposed", window, shape)
    if key not in sites.maps:
        output = _spread(sites, window, shape, transposed=True)
        sites.maps[key] = output, _Links(sites, output, window)
    output, links = sites.maps[key]
    return NeighbourMap(sites, output, window, links, to_fine=True)


@outside_graph
def inverse_map(coarse: Sites, fine: Sites, window: Window) -> NeighbourMap:
    """A transposed map whose outputs are given. It reuses the map that led from them, if any."""
    known, links = fine.maps.get(("strided", window), (None, None))
    if known is None or not known.same_as(coarse):
        expected = (fine.batch_size, *window.coarse_shape(fine.spatial_shape))
        if (coarse.batch_size, *coarse.spatial_shape) != expected:
            raise ValueError(
                f"inverse_conv: expected input to have the batch size and shape {list(expected)}, "
                f"which this window makes of {[fine.batch_size, *fine.spatial_shape]}, "
                f"got {[coarse.batch_size, *coarse.spatial_shape]}"
            )
        links = _Links(coarse, fine, window)
    return NeighbourMap(coarse, fine, window, links, to_fine=True)


def _spread(sites: Sites, window: Window, shape: tuple[int, ...], transposed: bool) -> Sites:
    if min(shape) < 1:
        raise ValueError(
            f"sparse map: expected an output of at least one cell an axis, got {list(shape)} "
            f"from spatial_shape {list(sites.spatial_shape)} and {window}"
        )
    return sites.reached_by(Spread(window, transposed, shape))
