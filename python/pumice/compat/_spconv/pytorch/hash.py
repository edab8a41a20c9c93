"""spconv's table from integer keys to numbers."""

import torch
from torch import Tensor

_INTEGERS = (torch.int32, torch.int64)


class HashTable:
    """Sorted keys, which are searched by bisection. It grows, so `max_size` is not read."""

    def __init__(
        self,
        device: torch.device,
        key_dtype: torch.dtype,
        value_dtype: torch.dtype,
        max_size: int = -1,
    ) -> None:
        if key_dtype not in _INTEGERS or value_dtype.itemsize not in (4, 8):
            raise ValueError(
                "HashTable: expected int32 or int64 keys and values of 4 or 8 bytes, "
                f"got {key_dtype} and {value_dtype}"
            )
        self.key_dtype, self.value_dtype = key_dtype, value_dtype
        self._keys = torch.empty(0, dtype=key_dtype, device=device)
        self._values = torch.empty(0, dtype=value_dtype, device=device)
        self.is_cpu = self._keys.is_cpu

    def insert(self, keys: Tensor, values: Tensor | None = None) -> None:
        """A key takes the last value that it is given, or 0 if it is given none."""
        self._check(keys, values)
        if values is None:
            parts = (keys, self._keys), (self._values.new_zeros(len(keys)), self._values)
        else:
            parts = (self._keys, keys), (self._values, values.detach())
        merged, order = torch.cat(parts[0]).sort(stable=True)
        self._keys, counts = merged.unique_consecutive(return_counts=True)
        self._values = torch.cat(parts[1])[order[counts.cumsum(0) - 1]]

    def query(self, keys: Tensor, values: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The keys' values, and which keys are absent. Those keep what `values` holds, or 0."""
        self._check(keys, values)
        if values is None:
            values = self._values.new_zeros(len(keys))
        if len(self._keys) == 0:
            return values, torch.ones_like(keys, dtype=torch.bool)
        places = torch.searchsorted(self._keys, keys.contiguous()).clamp_(max=len(self._keys) - 1)
        is_absent = self._keys[places] != keys
        return values.copy_(values.where(is_absent, self._values[places])), is_absent

    def insert_exist_keys(self, keys: Tensor, values: Tensor) -> Tensor:
        """Replaces the values of known keys. Returns uint8 flags, which are 1 for the others."""
        self._check(keys, values)
        is_absent = self.query(keys)[1]
        self.insert(keys[~is_absent], values[~is_absent])
        return is_absent.to(torch.uint8)

    def assign_arange_(self) -> Tensor:
        """Numbers the keys from 0, and returns their count."""
        if self.value_dtype not in _INTEGERS:
            raise ValueError(
                f"HashTable: assign_arange_ expected int32 or int64 values, got {self.value_dtype}"
            )
        self._values = torch.arange(len(self._keys), out=torch.empty_like(self._values))
        return self._count()

    def items(self, max_size: int = -1) -> tuple[Tensor, Tensor, Tensor]:
        """All keys, their values, and their count."""
        return self._keys.clone(), self._values.clone(), self._count()

    def _count(self) -> Tensor:
        dtype = torch.int64 if self.is_cpu else self.key_dtype
        return self._keys.new_full((1,), len(self._keys), dtype=dtype)

    def _check(self, keys: Tensor, values: Tensor | None) -> None:
        for name, given, own in ("keys", keys, self._keys), ("values", values, self._values):
            expected = (own.dtype, own.device, (keys.numel(),))
            if given is not None and (given.dtype, given.device, given.shape) != expected:
                raise ValueError(
                    f"HashTable: expected {name} to be {own.dtype} on {own.device}, of shape "
                    f"[{keys.numel()}], got {given.dtype} on {given.device}, of shape "
                    f"{list(given.shape)}"
                )
