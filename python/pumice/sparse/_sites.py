"""The occupied cells of a grid: checked, sorted and never changed."""

import operator
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils.weak import WeakIdKeyDictionary

from pumice import _C
from pumice._torch import expect_varying_rows, saved_tensor_hooks, without_dispatch_modes
from pumice._tracing import refuse_tracing
from pumice.sparse._streams import StreamGuard
from pumice.sparse._window import Window

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Lets a compiled graph, which has only the indices, find their sites. An entry may be outdated.
_by_address: "WeakValueDictionary[int, Sites]" = WeakValueDictionary()


def outside_graph(function: _Function) -> _Function:
    """Hides a function from the compiler, which torch.compiler.disable would import now.

    It marks the eager route. The compiler meets that when it has given up on one of the callers.
    """
    return cast(_Function, _disable_dynamo(function))


class Spread(NamedTuple):
    """What decides the cells that a strided or a transposed layer reaches."""

    window: Window
    transposed: bool
    output_shape: tuple[int, ...]

    @staticmethod
    def of(window: Window, transposed: bool, output_shape: Sequence[int]) -> "Spread | None":
        """None for an empty grid, which the layer will refuse once its input has been checked."""
        return Spread(window, transposed, tuple(output_shape)) if min(output_shape) > 0 else None


@dataclass(frozen=True, eq=False)
class Sites:
    """Its tensors are private copies, so whatever is derived from them stays true.

    Attributes:
        indices: int32 [rows, 1 + dimensions], batch first.
        keys: The rows' cell numbers, ascending.
        order: The row of each key, or None if the rows are sorted.
        duplicates: How many rows lie in the cell of an earlier row.
        maps: The neighbour maps that start here, and for a Spread the sites that it reaches. They
            hold no reference back.
    """

    indices: Tensor
    spatial_shape: tuple[int, ...]
    batch_size: int
    keys: Tensor
    order: Tensor | None = None
    duplicates: int = 0
    maps: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        self.before_reading()
        _by_address[self.indices.data_ptr()] = self
        expect_varying_rows(self.indices)

    @staticmethod
    def last_seen_at(indices: Tensor) -> "Sites | None":
        return _by_address.get(indices.data_ptr())

    @staticmethod
    @outside_graph
    def index(
        indices: Tensor,
        spatial_shape: Sequence[int],
        batch_size: int,
        allow_duplicates: bool = False,
        spread: Spread | None = None,
    ) -> "Sites":
        """Waits once for a device. The cells that `spread` reaches are counted in that wait."""
        refuse_tracing("pumice.sparse")
        shape, batch_size = checked_grid(spatial_shape, batch_size)
        if not isinstance(indices, Tensor):
            raise ValueError(
                f"SparseTensor: expected indices to be a tensor, got {type(indices).__name__}"
            )
        rows = len(indices) if indices.ndim else 0
        copy = indices.new_empty((rows, 1 + len(shape)), dtype=torch.int32)
        keys = indices.new_empty(rows, dtype=torch.int64)
        order = indices.new_empty(rows, dtype=torch.int32)
        arguments = indices, (batch_size, shape, copy, keys, order), allow_duplicates
        maps: dict[Hashable, Any] = {}
        if spread is None:
            is_sorted, duplicates = _C.sparse_index(*arguments)
        else:
            is_sorted, duplicates, reached = _C.sparse_index_and_spread(*arguments, *spread)
            maps[spread] = Sites.from_keys(reached, spread.output_shape, batch_size)
        sites = Sites(copy, shape, batch_size, keys, None if is_sorted else order, duplicates, maps)
        sites.remember(indices)
        return sites

    @staticmethod
    def from_keys(keys: Tensor, spatial_shape: tuple[int, ...], batch_size: int) -> "Sites":
        """`keys` must ascend strictly."""
        indices = keys.new_empty((len(keys), 1 + len(spatial_shape)), dtype=torch.int32)
        sites = Sites(indices, spatial_shape, batch_size, keys)
        refuse_tracing("pumice.sparse")
        _C.sparse_decode(sites.arguments())
        return sites

    def __getstate__(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)} | {"maps": {}}

    def __len__(self) -> int:
        return self.keys.shape[0]

    @property
    def rows(self) -> int:
        return self.keys.shape[0]

    @property
    def grid(self) -> list[int]:
        return [self.batch_size, *self.spatial_shape]

    def before_reading(self) -> None:
        """Readies the tensors for the current stream. The first call is on their maker's."""
        self._guard.before_reading()

    def arguments(self) -> "_C.SparseSites":
        self.before_reading()
        return self.batch_size, self.spatial_shape, self.indices, self.keys, self.order

    def reached_by(self, spread: Spread) -> "Sites":
        """Waits for a device the first time."""
        if spread not in self.maps:
            refuse_tracing("pumice.sparse")
            keys = _C.sparse_spread(self.arguments(), *spread)
            self.maps[spread] = Sites.from_keys(keys, spread.output_shape, self.batch_size)
        return cast(Sites, self.maps[spread])

    @outside_graph
    def copy_of_indices(self) -> Tensor:
        """For the user, who may write to it. Even in inference mode it counts its versions."""
        self.before_reading()
        return self._counted_copy(self.indices)

    @outside_graph
    def hand_on(self, indices: Tensor) -> Tensor:
        """The indices for a result on these cells, given the input's, which have just matched.

        They are the input's own, unless every later layer would have to wait to compare those.
        """
        if is_on_device(indices) and indices.is_inference():
            return self._counted_copy(indices)
        return indices

    def remember(self, indices: Tensor) -> None:
        """Notes that the user's `indices` now equal these."""
        _by_address[indices.data_ptr()] = self
        if _goes_by_version(indices):
            self._versions[indices] = _version(indices)

    @outside_graph
    def matches(self, indices: Tensor, spatial_shape: Sequence[int], batch_size: int) -> bool:
        """Whether these sites may stand for `indices`.

        A version counter misses writes through NumPy or `.data`, so contents are always compared.
        On a device the host cannot learn the answer without waiting. There it goes by the version,
        and the comparison is an assertion, queued ahead of whatever would use a stale map.
        """
        if checked_grid(spatial_shape, batch_size) != (self.spatial_shape, self.batch_size):
            return False
        if not isinstance(indices, Tensor) or not _goes_by_version(indices):
            return self._equals(indices)
        if self._versions.get(indices) != _version(indices):
            return False
        _C.sparse_assert_same(indices, self.arguments())
        return True

    def equals(self, indices: Tensor, grid: Sequence[int]) -> bool:
        """Waits for a device."""
        return self.grid == list(grid) and self._equals(indices)

    def were_copied_to(self, cells: Tensor, grid: Sequence[int]) -> bool:
        """As `equals`, for a tensor that nothing writes to. On a device it is an assertion."""
        if self.grid != list(grid) or self.indices.shape != cells.shape:
            return False
        if not is_on_device(cells):
            return self._equals(cells)
        _C.sparse_assert_same(cells, self.arguments())
        return True

    @outside_graph
    def first_rows(self) -> Tensor:
        """For each row, the first one in its cell."""
        self.before_reading()
        places = torch.searchsorted(self.keys, self.keys)
        if self.order is None:
            return places
        order = self.order.long()
        return torch.empty_like(order).scatter_(0, order, order[places])

    def distinct(self) -> tuple["Sites", Tensor, Tensor]:
        """The sites of each cell's first row, those rows, and each row's place among them.

        It waits for no device.
        """
        first_rows = self.first_rows()
        places = torch.arange(len(self), device=self.keys.device)
        counts = (first_rows == places).cumsum(0)
        kept = torch.searchsorted(counts, places[: len(self) - self.duplicates] + 1)
        keys, order = self.keys, self.order
        if order is not None:
            keys = torch.empty_like(keys).scatter_(0, order.long(), keys)
        keys, order = keys[kept].sort()
        order = None if self.order is None else order.int()
        sites = Sites(self.indices[kept], self.spatial_shape, self.batch_size, keys, order)
        return sites, kept, counts[first_rows] - 1

    @outside_graph
    def same_as(self, other: "Sites") -> bool:
        """Waits for a device the first time that it meets other, equal sites."""
        if self is other or other in self._twins:
            return True
        other.before_reading()
        if not self.equals(other.indices, other.grid):
            return False
        self._twins.add(other)
        return True

    def _counted_copy(self, indices: Tensor) -> Tensor:
        with torch.inference_mode(False):
            copy = indices.clone()
        self.remember(copy)
        return copy

    def _equals(self, indices: Tensor) -> bool:
        self.before_reading()
        if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
            return False
        refuse_tracing("pumice.sparse")
        # A selective checkpoint refuses an operator that only its second pass runs.
        with nullcontext() if saved_tensor_hooks() is None else without_dispatch_modes():
            return indices.device == self.indices.device and torch.equal(indices, self.indices)

    @cached_property
    def _guard(self) -> StreamGuard:
        return StreamGuard(self.indices, self.keys, self.order)

    @cached_property
    def _versions(self) -> WeakIdKeyDictionary:
        return WeakIdKeyDictionary()

    @cached_property
    def _twins(self) -> "WeakSet[Sites]":
        return WeakSet()


def is_on_device(tensor: Tensor) -> bool:
    """The executor stands for a card."""
    return tensor.is_cuda or _C.cpu_backend() == "simt"


def _goes_by_version(indices: Tensor) -> bool:
    """An inference tensor has no version."""
    return is_on_device(indices) and not indices.is_inference()


def _version(indices: Tensor) -> tuple[object, ...]:
    """Assigning to `.data` changes all but the counter."""
    return indices._version, indices.data_ptr(), indices.dtype, indices.shape, indices.stride()


def checked_grid(spatial_shape: Sequence[int], batch_size: int) -> tuple[tuple[int, ...], int]:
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
