"""Counts the times that the host would wait for a card."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pumice import _C

_OF_TORCH = {
    "_local_scalar_dense", "equal", "is_nonzero", "masked_select", "nonzero", "unique_consecutive",
    "unique_dim", "_unique2",
}  # fmt: skip


class Waits(TorchDispatchMode):
    """Pumice's reads from a device, and torch's operators whose result the host must see."""

    def __enter__(self):
        self._before, self._of_torch = _C.count_of_device_reads(), 0
        return super().__enter__()

    def __exit__(self, *error):
        self.count = self._of_torch + _C.count_of_device_reads() - self._before
        return super().__exit__(*error)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self._of_torch += operator.overloadpacket.__name__ in _OF_TORCH
        return operator(*args, **(kwargs or {}))


def waits_of(function, *arguments, **options):
    """The count, and the function's result. A backward pass is counted too, on this thread."""
    with torch.autograd.set_multithreading_enabled(False), Waits() as waits:
        result = function(*arguments, **options)
    return waits.count, result
