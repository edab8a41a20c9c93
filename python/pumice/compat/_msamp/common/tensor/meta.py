import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pumice.compat._msamp.common.dtype.dtypes import FORMATS, Floating, QType

# A scale and its inverse are both normal floats.
_LARGEST_EXPONENT = 126


class ScalingMeta:
    """A scale, its inverse, and the last `window_size` largest magnitudes, the newest first."""

    in_time_scaling = True

    def __init__(
        self,
        qtype: QType,
        scale: Tensor | None = None,
        scale_inv: Tensor | None = None,
        amax: Tensor | None = None,
        window_size: int = 1,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        if not isinstance(window_size, int) or window_size < 1:
            raise ValueError(f"ScalingMeta: expected a positive window_size, got {window_size!r}")
        self.qtype = qtype
        self.scale = torch.ones((), dtype=torch.float32) if scale is None else scale
        self.scale_inv = torch.ones((), dtype=torch.float32) if scale_inv is None else scale_inv
        self.amax = torch.zeros(window_size, dtype=torch.float32) if amax is None else amax
        self.window_size = window_size
        self.group = group

    @staticmethod
    def compute_scaling_factor(amax: Tensor, scale: Tensor, fp_max: float, margin: int) -> Tensor:
        """2 ** (floor(log2(fp_max / amax)) - margin), or `scale` if amax is 0 or not finite."""
        exponent = torch.frexp(fp_max / amax.double()).exponent - 1 - margin
        power = exponent.clamp(-_LARGEST_EXPONENT, _LARGEST_EXPONENT).double().exp2().float()
        return torch.where((amax > 0) & amax.isfinite(), power, scale)

    @staticmethod
    @contextlib.contextmanager
    def in_time_scaling_context(enabled: bool) -> Iterator[None]:
        """While disabled, a cast uses its meta's `scale` as it stands."""
        previous, ScalingMeta.in_time_scaling = ScalingMeta.in_time_scaling, enabled
        try:
            yield
        finally:
            ScalingMeta.in_time_scaling = previous

    def is_warmup(self) -> bool:
        return not bool(((self.amax > 0) & self.amax.isfinite()).all())

    def is_in_time_scaling(self) -> bool:
        return ScalingMeta.in_time_scaling and (self.window_size == 1 or self.is_warmup())

    def reset_scaling_factor(self, qtype: QType | None = None) -> None:
        qtype = qtype or self.qtype
        if qtype in FORMATS:
            largest = Floating.qfp_max[qtype]
            self.scale.copy_(self.compute_scaling_factor(self.amax[0], self.scale, largest, 0))
        else:
            self.scale.fill_(1)

    def copy_(self, src: "ScalingMeta") -> None:
        self.amax.copy_(src.amax)
        self.scale.copy_(src.scale)
        self.scale_inv.copy_(src.scale_inv)
        self.qtype, self.window_size = src.qtype, src.window_size

    def clone(self) -> "ScalingMeta":
        result = copy.deepcopy(self)
        result.group = self.group
        return result

    def to(self, device: torch.device | str) -> "ScalingMeta":
        for name in ("scale", "scale_inv", "amax"):
            setattr(self, name, getattr(self, name).to(device))
        return self

    def cuda(self) -> "ScalingMeta":
        return self.to("cuda")

    @property
    def is_cuda(self) -> bool:
        return self.scale.is_cuda

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"group": None}

    def __repr__(self) -> str:
        return (
            f"ScalingMeta({self.qtype.name}, scale={float(self.scale):g}, "
            f"scale_inv={float(self.scale_inv):g}, amax={self.amax.tolist()})"
        )
