"""The timer that every sparse tensor carries."""

import contextlib
import warnings


class CUDAKernelTimer:
    """It is always off, as in spconv's build for the CPU."""

    enable = False

    def __init__(self, enable: bool = True) -> None:
        if enable:
            warnings.warn(
                "CUDAKernelTimer: Pumice records no timings; use torch.profiler", stacklevel=2
            )

    def record(self, name: str, stream: int = 0) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    namespace = record

    def get_all_pair_time(self) -> dict[str, float]:
        return {}
