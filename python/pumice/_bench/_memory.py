"""How much memory one call needs, whichever allocator it uses."""

import ctypes
import gc
import re
from pathlib import Path

import torch

from pumice._bench._case import Trial


def peak_bytes(trial: Trial, device: str) -> int | None:
    """The most that the call adds to what was in use before it, or None if that cannot be told."""
    if trial.before is not None:
        trial.before()
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        trial.run()
        return torch.cuda.max_memory_allocated() - before
    try:
        # Freed memory that is still resident would be reused unseen.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except (AttributeError, OSError):
        return None
    before = _peak_resident_bytes()
    trial.run()
    return _peak_resident_bytes() - before


def _peak_resident_bytes() -> int:
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
