"""How much memory some work needs, whichever allocator it uses, and how much there is."""

import gc
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch

from pumice import _memory
from pumice._cli._bench._case import Trial

# A container's limit, in the second and the first version of control groups.
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def peak_bytes(trial: Trial, device: str) -> int | None:
    """The most that the call adds to what was in use before it, or None if that cannot be told."""
    if trial.before is not None:
        trial.before()
    peak = start_peak(device)
    trial.run()
    return peak()


def start_peak(device: str) -> Callable[[], int | None]:
    """Returns a function that gives the most memory added since now, if that can be told."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        allocated = torch.cuda.memory_allocated()
        return lambda: torch.cuda.max_memory_allocated() - allocated
    try:
        # Freed memory that is still resident would be reused unseen.
        _memory.release()
        _memory.trim_heap()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    except OSError:
        return lambda: None
    before = _field("/proc/self/status", "VmHWM")
    return lambda: _field("/proc/self/status", "VmHWM") - before


def resident_bytes(process: int | str = "self") -> int:
    """Zero for a process that has ended."""
    try:
        return _field(f"/proc/{process}/status", "VmRSS")
    except (OSError, ValueError):
        return 0


def resident_peak_bytes() -> int | None:
    """This process's largest size since `start_peak`, or None if that cannot be told."""
    with suppress(OSError, ValueError):
        return _field("/proc/self/status", "VmHWM")
    return None


def available_bytes() -> int | None:
    """What another process could use, or None if that cannot be told."""
    amounts = []
    with suppress(OSError, ValueError):
        amounts.append(_field("/proc/meminfo", "MemAvailable"))
    for path in _LIMITS:
        with suppress(OSError, ValueError):
            amounts.append(int(Path(path).read_text()) - resident_bytes())
    return min(amounts, default=None)


def _field(path: str, name: str) -> int:
    (kilobytes,) = re.findall(rf"{name}:\s*(\d+) kB", Path(path).read_text())
    return 1024 * int(kilobytes)
