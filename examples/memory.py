"""Measures the memory that training steps need."""

import ctypes
import re
from contextlib import suppress
from pathlib import Path

import torch


class PeakMemory:
    """Counts from what is in use when it is made: the process's resident size, or a GPU's tensors.

    On a CPU it needs Linux, and gives None elsewhere.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        return_freed_memory()
        self.reset()
        self.start = self._peak()

    def reset(self) -> None:
        """Forgets the peak so far."""
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
        else:
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")

    def read(self) -> int | None:
        peak = self._peak()
        return None if peak is None or self.start is None else peak - self.start

    def _peak(self) -> int | None:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device)
        with suppress(OSError):
            if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
                return 1024 * int(found[1])
        return None


def return_freed_memory() -> None:
    """glibc keeps what loading and saving have freed, which would then count as training's."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)
