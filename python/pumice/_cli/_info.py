"""Describes this installation and its machine, for `pumice info` and benchmark reports."""

import platform
from pathlib import Path

import torch

from pumice import _C


def describe() -> dict[str, str | int]:
    return {
        "pumice": _C.version(),
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "processor": _processor(),
        "backend": _C.cpu_backend(),
        "backends": ", ".join(_C.cpu_backends()),
        "threads": _C.thread_count(),
        "cuda": _C.cuda_status(),
    }


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            key, _, value = line.partition(":")
            if key.strip() == "model name":
                return value.strip()
    return platform.processor() or platform.machine()
