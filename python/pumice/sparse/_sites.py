"""The occupied cells of a grid: checked, sorted and never changed."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from pumice import _C

_Function = TypeVar("_Function", bound=Callable[..., Any])


def outside_graph(function: _Function) -> _Function:
    """Makes a function one graph break. torch.compiler.disable would import the compiler now.

    Maps depend on the indices' values and live in Python objects, so no graph can hold them.
    """
    return cast(_Function, _disable_dynamo(function))


@dataclass(frozen=True, eq=False)
class Sites:
    """Its tensors are private copies, so whatever is derived from them stays true.

    Attributes:
        indices: int32 [rows, 1 + dimensions], batch first.
        keys: The rows' cell numbers, ascending.
        order: The row of each key, or None if the rows are sorted.
        duplicates: How many rows lie in the cell of an earlier row.
        maps: The neighbour maps that start here. They hold no reference back.
    """

    indices: Tensor
    spatial_shape: tuple[int, ...]
    batch_size: int
    keys: Tensor
    order: Tensor | None = None
    duplicates: int = 0
    maps: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @staticmethod
    @outside_graph
    def index(
        indices: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        allow_duplicates: bool = False,
    ) -> "Sites":
        shape, batch_size = _grid(spatial_shape, batch_size)
        if not isinstance(indices, Tensor):
            raise ValueError(
                f"SparseTensor: expected indices to be a tensor, got {type(indices).__name__}"
            )
        rows = len(indices) if indices.ndim else 0
        copy = indices.new_empty((rows, 1 + len(shape)), dtype=torch.int32)
        keys = indices.new_empty(rows, dtype=torch.int64)
        order = indices.new_empty(rows, dtype=torch.int32)
        is_sorted, duplicates = _C.sparse_index(
            indices, (batch_size, shape, copy, keys, order), allow_duplicates
        )
        return Sites(copy, shape, batch_size, keys, None if is_sorted else order, duplicates)

    @staticmethod
    def from_keys(keys: Tensor, spatial_shape: tuple[int, ...], batch_size: int) -> "Sites":
        """`keys` must ascend strictly."""
        indices = keys.new_empty((len(keys), 1 + len(spatial_shape)), dtype=torch.int32)
        sites = Sites(indices, spatial_shape, batch_size, keys)
        _C.sparse_decode(sites.arguments())
        return sites

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "maps": {}}

    def __len__(self) -> int:
        return self.keys.shape[0]

    def arguments(self) -> "_C.SparseSites":
        return self.batch_size, self.spatial_shape, self.indices, self.keys, self.order

    @outside_graph
    def matches(self, indices: Tensor, spatial_shape: Sequence[int], batch_size: int) -> bool:
        """Compares contents: a version counter misses writes through NumPy or `.data`."""
        return (
            _grid(spatial_shape, batch_size) == (self.spatial_shape, self.batch_size)
            and isinstance(indices, Tensor)
            and indices.dtype in (torch.int32, torch.int64)
            and indices.device == self.indices.device
            and torch.equal(indices, self.indices)
        )

    def first_rows(self) -> Tensor:
        """For each row, the first one in its cell."""
        places = torch.searchsorted(self.keys, self.keys)
        if self.order is None:
            return places
        order = self.order.long()
        return torch.empty_like(order).scatter_(0, order, order[places])

    def same_as(self, other: "Sites") -> bool:
        return self is other or self.matches(other.indices, other.spatial_shape, other.batch_size)


def _grid(spatial_shape: Sequence[int], batch_size: int) -> tuple[tuple[int, ...], int]:
    try:
        shape, batch_size = tuple(map(operator.index, spatial_shape)), operator.index(batch_size)
        if all(abs(size) < 2**63 for size in (*shape, batch_size)):
            return shape, batch_size
    except TypeError:
        pass
    raise ValueError(
        "SparseTensor: expected spatial_shape to be a sequence of integers and batch_size an "
        f"integer, all below 2^31, got {spatial_shape!r} and {batch_size!r}"
    )
