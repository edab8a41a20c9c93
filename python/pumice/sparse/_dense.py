"""Copies rows to and from the cells of a dense tensor. Each is the other's derivative."""

from typing import Any

import torch
from torch import Tensor

from pumice import _C
from pumice._tracing import refuse_tracing
from pumice.sparse._rows import plain
from pumice.sparse._sites import Sites, outside_graph


@outside_graph
def to_dense(features: Tensor, sites: Sites, channels_first: bool) -> Tensor:
    dense: Tensor = _Scatter.apply(features, sites, channels_first)
    return dense


@outside_graph
def from_dense(dense: Tensor, channels_first: bool) -> tuple[Sites, Tensor]:
    """The cells that have a channel other than zero, sorted, and their features."""
    if not isinstance(dense, Tensor) or not 3 <= dense.ndim <= 6:
        received = list(dense.shape) if isinstance(dense, Tensor) else type(dense).__name__
        raise ValueError(
            "from_dense: expected dense to be a tensor of a batch axis, a channel axis and one to "
            f"four more, got {received}"
        )
    cells = _channels_last(dense.detach().resolve_neg(), channels_first)
    if 0 in cells.shape[1:-1]:
        raise ValueError(
            f"from_dense: expected dense to have a cell on each axis, got {list(dense.shape)}"
        )
    if not cells.movedim(-1, 1).is_contiguous():
        cells = cells.contiguous()
    active = cells.new_empty(cells.shape[:-1], dtype=torch.uint8)
    refuse_tracing("pumice.sparse")
    _C.find_active_cells("from_dense", cells, active)
    sites = Sites.from_keys(active.view(-1).nonzero()[:, 0], tuple(active.shape[1:]), len(active))
    return sites, _Gather.apply(dense, sites, channels_first)


def _channels_last(dense: Tensor, channels_first: bool) -> Tensor:
    return dense.movedim(1, -1) if channels_first else dense


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, sites: Sites, channels_first: bool) -> Tensor:
        shape = [sites.batch_size, *sites.spatial_shape]
        shape.insert(1 if channels_first else len(shape), features.shape[1])
        dense = features.new_empty(shape)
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
