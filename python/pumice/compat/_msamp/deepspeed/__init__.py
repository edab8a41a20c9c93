"""`deepspeed` with MS-AMP's `initialize`. Names not defined here are the real package's."""

from typing import Any

from pumice import _extras

_extras.require("msamp.deepspeed", "deepspeed", "deepspeed")

import deepspeed  # noqa: E402

from pumice.compat._msamp.deepspeed._group import init_distributed  # noqa: E402
from pumice.compat._msamp.deepspeed._initialize import initialize  # noqa: E402

__all__ = ["init_distributed", "initialize"]

# On a CPU, starting a process group would compile this operator, which only inference uses.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def __getattr__(name: str) -> Any:
    return getattr(deepspeed, name)
