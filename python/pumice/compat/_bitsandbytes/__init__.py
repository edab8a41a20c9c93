"""Stands in for bitsandbytes' optimizers. See docs/bitsandbytes.md."""

from pumice.compat import _registry
from pumice.compat._bitsandbytes import functional, nn, optim

__all__ = ["functional", "nn", "optim"]
__version__ = _registry.ADAPTERS["bitsandbytes"].version
