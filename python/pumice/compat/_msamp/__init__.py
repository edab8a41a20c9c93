"""Microsoft's MS-AMP, on Pumice. See docs/msamp.md."""

import importlib
from types import ModuleType

from pumice.compat._msamp import common, nn, optim
from pumice.compat._msamp._initialize import initialize, opt_levels
from pumice.compat._msamp.nn import LinearReplacer, clip_grad_norm_
from pumice.compat._msamp.optim import DSAdam, LBAdam, LBAdamW

__version__ = "0.4.0"
__all__ = [
    "DSAdam",
    "LBAdam",
    "LBAdamW",
    "LinearReplacer",
    "clip_grad_norm_",
    "common",
    "initialize",
    "nn",
    "opt_levels",
    "optim",
]


def __getattr__(name: str) -> ModuleType:
    # DeepSpeed is optional, and slow to import.
    if name == "deepspeed":
        return importlib.import_module(f"{__name__}.deepspeed")
    raise AttributeError(f"Pumice's adapter for msamp does not provide 'msamp.{name}'")
