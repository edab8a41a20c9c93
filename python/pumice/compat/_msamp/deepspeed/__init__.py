"""`deepspeed` with MS-AMP's `initialize`. The names that are not defined here are the real package's."""

import importlib.util
from typing import Any

if importlib.util.find_spec("deepspeed") is None:
    raise ModuleNotFoundError(
        "msamp.deepspeed needs DeepSpeed: pip install 'pumice[deepspeed]'", name="deepspeed"
    )

import deepspeed

from pumice.compat._msamp.deepspeed._group import init_distributed
from pumice.compat._msamp.deepspeed._initialize import initialize

__all__ = ["init_distributed", "initialize"]

# On a CPU, starting a process group would compile this operator, which only inference uses.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def __getattr__(name: str) -> Any:
    return getattr(deepspeed, name)
