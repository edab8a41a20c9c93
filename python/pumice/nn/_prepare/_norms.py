"""Norms, which `convert_norms` recognizes."""

from dataclasses import dataclass
from typing import Any

import torch

from pumice._swap import Change, Forward, swap
from pumice.nn._convert import convert_norm
from pumice.nn._modules import LayerNorm, RMSNorm
from pumice.nn._prepare._conditions import has_kernels

_UNPATCHED = {LayerNorm: torch.nn.LayerNorm.forward, RMSNorm: torch.nn.RMSNorm.forward}


@dataclass(frozen=True)
class TorchNorm(Change):
    """Pumice's classes refuse float64, but a prepared model must take what it took before."""

    def members(self, original: Any, forward: Forward) -> dict[str, Any]:
        argument = "input" if original is LayerNorm else "x"
        torchs, known = original.__base__, _UNPATCHED[original]

        def norm(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            input = args[0] if args else kwargs.get(argument)
            is_ours = torchs.forward is known and has_kernels(input, module.weight)
            return (forward if is_ours else torchs.forward)(module, *args, **kwargs)

        return {"forward": norm}


def prepare_norm(module: torch.nn.Module) -> None:
    if convert_norm(module) and type(module) in (LayerNorm, RMSNorm):
        swap(module, TorchNorm())
