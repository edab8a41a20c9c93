"""What changes in an installed bitsandbytes besides `optim`. Its quantized layers stay its own."""

import importlib
from types import ModuleType

from pumice.compat._bitsandbytes import functional
from pumice.compat._bitsandbytes.optim import GlobalOptimManager

_REMOVED_IN_0_50 = (
    "quantize",
    "dequantize",
    "quantize_no_absmax",
    "dequantize_no_absmax",
    "percentile_clipping",
)


def patch(library: ModuleType) -> None:
    real_functional = importlib.import_module(f"{library.__name__}.functional")
    for name in _REMOVED_IN_0_50:
        setattr(real_functional, name, getattr(functional, name))

    # If it was imported first, the library's embeddings report to its own manager.
    modules = vars(importlib.import_module(f"{library.__name__}.nn.modules"))
    if modules.get("GlobalOptimManager", GlobalOptimManager) is not GlobalOptimManager:
        GlobalOptimManager.get_instance()._take_over(modules["GlobalOptimManager"].get_instance())
        modules["GlobalOptimManager"] = GlobalOptimManager
