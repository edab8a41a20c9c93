"""The memory that a scaled tensor shares with its views."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from pumice.fp8 import _kernels
from pumice.fp8._kernels import Encoded, Format

_View = TypeVar("_View", bound="StoreView")


@dataclass(eq=False)
class Store:
    """A view is given as any tensor with its shape, strides and offset into `payload`.

    Attributes:
        used: Elements from this one on are zero under any scale. FSDP pads its shards so, and a
            view of the rest may then change the scale as freely as a view of the whole.
        revision: Replaced at every write. torch's version counter misses those through `.data`
            or a DTensor.
        cleared: The last write was `clear`.
    """

    payload: Tensor
    scale: Tensor
    amax: Tensor
    format: Format
    used: int
    revision: object = field(default_factory=object)
    cleared: bool = False

    @classmethod
    def of(cls, cast: _kernels.Cast, format: Format) -> "Store":
        return cls(*cast, format, cast.payload.numel())

    @property
    def per_row(self) -> bool:
        return self.scale.dim() > 0

    def parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.payload, self.scale, self.amax

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Store":
        payload, scale, amax = map(function, self.parts())
        return Store(payload, scale, amax, self.format, self.used)

    def is_whole(self, view: Tensor) -> bool:
        return view.shape == self.payload.shape and self._is_prefix(view)

    def is_covered_by(self, view: Tensor) -> bool:
        """Whether the scale bears on no element outside the view."""
        if self.per_row:
            return self.is_whole(view)
        return view.numel() >= self.used and self._is_prefix(view)

    def payload_of(self, view: Tensor) -> Tensor:
        return self.payload if self.is_whole(view) else _seen_as(self.payload, view)

    def writable_payload_of(self, view: Tensor) -> Tensor:
        end = view.numel() if self._is_prefix(view) else self.payload.numel()
        self.used = max(self.used, end)
        return self.payload_of(view)

    def read(self, view: Tensor, dtype: torch.dtype) -> Tensor:
        if self.per_row and not self.is_whole(view):
            return _seen_as(self._decoded(dtype), view).clone(memory_format=torch.contiguous_format)
        return _kernels.decode(self.payload_of(view), self.scale, self.format, dtype)

    def write(self, view: Tensor, source: Encoded, known_amax: Tensor | None = None) -> None:
        """`source` has the view's shape, and memory of its own. The scale is chosen afresh."""
        covered = self.is_covered_by(view)
        payload = self.writable_payload_of(view)
        if not covered:
            values = source.values
            if source.format is not None and source.scale is not None:
                values = _kernels.decode(values, source.scale, source.format)
            whole = self._decoded(torch.float32)
            _seen_as(whole, view).copy_(values)
            source, payload, known_amax = Encoded(whole), self.payload, None
        _kernels.cast_into(
            source,
            self.format,
            per_row=self.per_row,
            known_amax=known_amax,
            amax=self.amax,
            scale=self.scale,
            payload=payload,
        )
        self._note_write()

    def assign(self, view: Tensor, payload: Tensor, scale: Tensor, amax: Tensor) -> None:
        """Copies parts of the same format into a view that covers the store."""
        self.writable_payload_of(view).copy_(payload)
        self.scale.copy_(scale)
        self.amax.copy_(amax)
        self._note_write()

    def clear(self) -> None:
        self.payload.zero_()
        self.scale.fill_(1)
        self.amax.zero_()
        self._note_write(cleared=True)

    def multiply(self, factor: Tensor | float) -> None:
        """Exact for the payload, which stays as it is."""
        self.scale.mul_(factor)
        self.amax.mul_(factor).abs_()
        self._note_write()

    def _note_write(self, cleared: bool = False) -> None:
        self.revision, self.cleared = object(), cleared

    def _decoded(self, dtype: torch.dtype) -> Tensor:
        return _kernels.decode(self.payload, self.scale, self.format, dtype)

    def _is_prefix(self, view: Tensor) -> bool:
        return not view.storage_offset() and view.is_contiguous()


def _seen_as(whole: Tensor, view: Tensor) -> Tensor:
    offset = whole.storage_offset() + view.storage_offset()
    return whole.as_strided(view.shape, view.stride(), offset)


class StoreView(Tensor):
    """A tensor whose elements lie in a store. `ScaledTensor` gives it its behaviour."""

    _store: Store

    @classmethod
    def _wrap(
        cls: type[_View],
        store: Store,
        dtype: torch.dtype,
        layout: tuple[Sequence[int], Sequence[int], int | torch.SymInt] | None = None,
    ) -> _View:
        """`layout` holds a view's shape, strides and offset."""
        shape, strides, offset = layout or (store.payload.shape, store.payload.stride(), 0)
        result = Tensor._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=dtype, device=store.payload.device
        )
        result._store = store
        return result

    @property
    def payload(self) -> Tensor:
        return self._store.writable_payload_of(self)

    @property
    def scale(self) -> Tensor:
        """A view has the scale of the tensor that it was taken from."""
        return self._store.scale

    @property
    def amax(self) -> Any:
        """Hides the method of that name; `torch.amax` still works."""
        return self._store.amax

    @property
    def format(self) -> Format:
        return self._store.format

    @property
    def per_row(self) -> bool:
        return self._store.per_row

    def _encoded(self) -> Encoded:
        if self.per_row:
            return Encoded(self._store.read(self, torch.float32))
        return Encoded(self._store.payload_of(self), self.format, self.scale)

    def _amax_for_recast(self) -> Tensor | None:
        """Rounding to float16 hardly moves the amax, so that pass is saved."""
        reusable = self.format == "float16" and self._store.is_covered_by(self)
        return self._store.amax if reusable else None
