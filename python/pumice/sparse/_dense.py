"""Copies rows to and from the cells of a dense tensor. Each is the other's derivative."""

from typing import Any

import torch
from torch import Tensor

from pumice import _C
from pumice._op import Saved, define
from pumice._tracing import refuse_tracing
from pumice.sparse import _formulas
from pumice.sparse._recorded import (
    AnySites,
    RecordedSites,
    current,
    is_recording,
    promised,
    sites_of,
)
from pumice.sparse._rows import plain
from pumice.sparse._sites import Sites, outside_graph


def to_dense(features: Tensor, sites: AnySites, channels_first: bool) -> Tensor:
    """The first row of a cell stands for it."""
    sites = current(sites)
    if isinstance(sites, Sites):
        return _eager_to_dense(features, sites, channels_first)
    dense: Tensor = _recorded_to_dense(features, sites.indices, sites.grid, channels_first)
    return dense


def from_dense(dense: Tensor, channels_first: bool) -> tuple[AnySites, Tensor]:
    """The cells that have a channel other than zero, sorted, and their features."""
    if not isinstance(dense, Tensor) or not 3 <= dense.ndim <= 6:
        received = list(dense.shape) if isinstance(dense, Tensor) else type(dense).__name__
        raise ValueError(
            "from_dense: expected dense to be a tensor of a batch axis, a channel axis and one to "
            f"four more, got {received}"
        )
    view = _channels_last(dense, channels_first)
    if any(size == 0 for size in view.shape[1:-1]):
        raise ValueError(
            f"from_dense: expected dense to have a cell on each axis, got {list(dense.shape)}"
        )
    if not is_recording():
        return _eager_from_dense(dense, channels_first)
    cells = promised(_formulas.active_cells(view.detach()))
    sites = RecordedSites.index(cells, view.shape[1:-1], view.shape[0], allow_duplicates=True)
    return sites, view[cells.long().unbind(1)]


@outside_graph
def _eager_to_dense(features: Tensor, sites: Sites, channels_first: bool) -> Tensor:
    if sites.duplicates:
        sites, kept, _ = sites.distinct()
        features = features.index_select(0, kept)
    dense: Tensor = _Scatter.apply(features, sites, channels_first)
    return dense


@outside_graph
def _eager_from_dense(dense: Tensor, channels_first: bool) -> tuple[Sites, Tensor]:
    cells = _channels_last(dense.detach().resolve_neg(), channels_first)
    if not cells.movedim(-1, 1).is_contiguous():
        cells = cells.contiguous()
    active = cells.new_empty(cells.shape[:-1], dtype=torch.uint8)
    refuse_tracing("pumice.sparse")
    _C.find_active_cells("from_dense", cells, active)
    sites = Sites.from_keys(active.view(-1).nonzero()[:, 0], tuple(active.shape[1:]), len(active))
    return sites, _Gather.apply(dense, sites, channels_first)


def _new_dense(features: Tensor, grid: list[int], channels_first: bool) -> Tensor:
    place = 1 if channels_first else len(grid)
    return features.new_empty([*grid[:place], features.shape[1], *grid[place:]])


def _channels_last(dense: Tensor, channels_first: bool) -> Tensor:
    return dense.movedim(1, -1) if channels_first else dense


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, sites: Sites, channels_first: bool) -> Tensor:
        dense = _new_dense(features, sites.grid, channels_first)
        cells = _channels_last(dense, channels_first)
        refuse_tracing("pumice.sparse")
        _C.scatter_to_dense("to_dense", plain(features), sites.indices, cells)
        ctx.options = sites, channels_first
        return dense

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Gather.apply(grad, *ctx.options), None, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dense: Tensor, sites: Sites, channels_first: bool) -> Tensor:
        cells = _channels_last(dense.resolve_neg(), channels_first)
        features = dense.new_empty((len(sites), cells.shape[-1]))
        refuse_tracing("pumice.sparse")
        _C.gather_from_dense("from_dense", cells, sites.indices, features)
        ctx.options = sites, channels_first
        return features

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Scatter.apply(grad, *ctx.options), None, None


def _forward(
    features: Tensor, cells: Tensor, grid: list[int], channels_first: bool, *, run: bool = True
) -> tuple[Tensor]:
    if not run:
        return (_new_dense(features, grid, channels_first),)
    return (_eager_to_dense(features.detach(), sites_of(cells, grid), channels_first),)


def _save(needs: Any, outputs: Any, features: Tensor, cells: Tensor, *options: Any) -> Saved:
    return (cells,), options


def _backward(
    grad: Tensor, cells: Tensor, grid: list[int], channels_first: bool, *, run: bool = True
) -> tuple[Tensor]:
    if not run:
        return (grad.new_empty((cells.shape[0], grad.shape[1 if channels_first else -1])),)
    return (_gathered(grad.detach(), cells, grid, channels_first),)


def _gathered(grad: Tensor, cells: Tensor, grid: list[int], channels_first: bool) -> Tensor:
    sites = sites_of(cells, grid)
    rows: Tensor = _Gather.apply(grad, sites, channels_first)
    if sites.duplicates:
        is_first = sites.first_rows() == torch.arange(len(sites), device=rows.device)
        rows = rows.where(is_first[:, None], 0)
    return rows


_recorded_to_dense = define(
    "sparse_to_dense",
    _forward,
    _save,
    _backward,
    _formulas.to_dense,
    backward_formula=lambda *arguments: (_gathered(*arguments),),
    capturable=False,
)
