"""Features on the occupied cells of a grid."""

from collections.abc import Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

from pumice.sparse import _dense
from pumice.sparse._carrier import Carrier, teach_deepspeed
from pumice.sparse._sites import Sites, outside_graph

Duplicates = Literal["error", "first", "sum", "mean"]


class _Coordinates:
    """Keeps sites in step with an index tensor that the user may write to."""

    def __init__(self, sites: Sites, indices: Tensor | None = None) -> None:
        self.spatial_shape = sites.spatial_shape
        self.batch_size = sites.batch_size
        self._sites = sites
        self._indices = indices

    @outside_graph
    def indices(self) -> Tensor:
        if self._indices is None:
            self._indices = self._sites.copy_of_indices()
        return self._indices

    @outside_graph
    def sites(self) -> Sites:
        teach_deepspeed()
        grid = (self.spatial_shape, self.batch_size)
        if self._indices is not None and not self._sites.matches(self._indices, *grid):
            self._sites = Sites.index(self._indices, *grid)
        self._sites.before_reading()
        return self._sites

    def handed_on(self) -> "_Coordinates":
        indices = None if self._indices is None else self._sites.hand_on(self._indices)
        return self if indices is self._indices else _Coordinates(self._sites, indices)


class SparseTensor(Carrier):
    """One row of features for each occupied cell of a batch of grids.

    Args:
        features: [rows, channels].
        indices: int32 or int64 [rows, 1 + dimensions]: the batch entry, then the cell.
        spatial_shape: The size of each of one to four axes, in the order of the indices.
        batch_size: The number of grids.
        duplicates: What to do with rows that share a cell: raise an "error", keep the "first", or
            take their "sum" or "mean". A merged row stands where its first one stood.
    """

    def __init__(
        self,
        features: Tensor,
        indices: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        *,
        duplicates: Duplicates = "error",
    ) -> None:
        self._features, self._coordinates = _admit(
            features, indices, spatial_shape, batch_size, duplicates
        )

    @property
    def features(self) -> Tensor:
        return self._features

    @property
    def indices(self) -> Tensor:
        """May be changed in place: the next layer checks it again and builds new maps."""
        return self._coordinates.indices()

    @property
    def spatial_shape(self) -> tuple[int, ...]:
        return self._coordinates.spatial_shape

    @property
    def batch_size(self) -> int:
        return self._coordinates.batch_size

    def with_features(self, features: Tensor) -> "SparseTensor":
        """Other features on the same cells. The two tensors share their indices and maps."""
        _check_features(features, self._features.shape[0], self._features.device)
        return SparseTensor._from(features, self._coordinates)

    def to_dense(self, *, channels_first: bool = True) -> Tensor:
        """[batch_size, channels, *spatial_shape], or with the channels last. Empty cells are 0."""
        return _dense.to_dense(self._features, self._sites(), channels_first)

    @staticmethod
    def from_dense(dense: Tensor, *, channels_first: bool = True) -> "SparseTensor":
        """The cells of `dense` that have a channel other than zero, sorted."""
        return SparseTensor._on(*_dense.from_dense(dense, channels_first))

    def __add__(self, other: "SparseTensor") -> "SparseTensor":
        if not isinstance(other, SparseTensor):
            return NotImplemented
        like = self if self._coordinates is other._coordinates else _on_same_sites(self, other)
        if self._features.shape != other._features.shape:
            raise ValueError(
                "SparseTensor: expected both terms of a sum to have the same channels, "
                f"got {self._features.shape[1]} and {other._features.shape[1]}"
            )
        return like.with_features(self._features + other._features)

    def __repr__(self) -> str:
        rows, channels = self._features.shape
        return (
            f"SparseTensor(rows={rows}, channels={channels}, spatial_shape={self.spatial_shape}, "
            f"batch_size={self.batch_size}, dtype={self._features.dtype})"
        )

    def _sites(self) -> Sites:
        return self._coordinates.sites()

    def _with_result(self, features: Tensor) -> "SparseTensor":
        """As `with_features`, for a layer that has just called `_sites`."""
        return SparseTensor._from(features, self._coordinates.handed_on())

    @staticmethod
    def _on(sites: Sites, features: Tensor) -> "SparseTensor":
        return SparseTensor._from(features, _Coordinates(sites))

    @staticmethod
    def _from(features: Tensor, coordinates: _Coordinates) -> "SparseTensor":
        tensor = object.__new__(SparseTensor)
        tensor._features, tensor._coordinates = features, coordinates
        return tensor


@outside_graph
def _admit(
    features: Tensor,
    indices: Tensor,
    spatial_shape: Sequence[int],
    batch_size: int,
    duplicates: Duplicates,
) -> tuple[Tensor, _Coordinates]:
    if duplicates not in get_args(Duplicates):
        raise ValueError(
            f"SparseTensor: expected duplicates to be one of {get_args(Duplicates)}, "
            f"got {duplicates!r}"
        )
    teach_deepspeed()
    sites = Sites.index(indices, spatial_shape, batch_size, duplicates != "error")
    _check_features(features, len(sites), indices.device)
    if sites.duplicates:
        features, sites, kept = merge_duplicates(features, sites, duplicates)
        with torch.inference_mode(False):
            indices = indices[kept]
        sites.remember(indices)
    return features, _Coordinates(sites, indices)


def merge_duplicates(
    features: Tensor, sites: Sites, how: Duplicates
) -> tuple[Tensor, Sites, Tensor]:
    """The merged features, their sites, and the first row of each cell. It waits for no device."""
    keys = sites.keys
    places = torch.arange(len(sites), device=keys.device)
    cell_of_place = (keys.diff(prepend=keys[:1]) != 0).cumsum(0)
    bounds = torch.searchsorted(cell_of_place, places[: len(sites) - sites.duplicates + 1])
    order = places if sites.order is None else sites.order.long()
    kept, cells = order[bounds[:-1]].sort()
    merged = Sites(
        sites.indices[kept], sites.spatial_shape, sites.batch_size, keys[bounds[:-1]],
        None if sites.order is None else cells.argsort().int(),
    )  # fmt: skip
    if how == "first":
        return features.index_select(0, kept), merged, kept
    if not features.is_floating_point():
        raise ValueError(f"SparseTensor: expected floating features to merge, got {features.dtype}")
    wide = features.index_select(0, order).to(torch.promote_types(features.dtype, torch.float32))
    reduced = torch.segment_reduce(wide, how, lengths=bounds.diff(), unsafe=True)
    return reduced.index_select(0, cells).to(features.dtype), merged, kept


def _check_features(features: Tensor, rows: int, device: torch.device) -> None:
    if not isinstance(features, Tensor):
        received = type(features).__name__
    elif features.ndim != 2 or features.shape[0] != rows or features.device != device:
        received = f"shape {list(features.shape)} on {features.device}"
    else:
        return
    raise ValueError(
        f"SparseTensor: expected features to be a tensor of shape [{rows}, channels] on {device}, "
        f"a row for each row of indices, got {received}"
    )


@outside_graph
def _on_same_sites(first: SparseTensor, second: SparseTensor) -> SparseTensor:
    """`first`, with the coordinates that a result of both should have."""
    if not first._sites().same_as(second._sites()):
        raise ValueError(
            "SparseTensor: expected both terms of a sum to have the same grid and the same indices "
            f"in the same order, got {first} and {second}"
        )
    return first._with_result(first.features)
