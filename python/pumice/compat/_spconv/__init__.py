"""spconv 2's layers, tensor and voxel generators, on Pumice. See docs/spconv.md."""

from pumice.compat._registry import ADAPTERS
from pumice.compat._spconv import constants, core
from pumice.compat._spconv.core import ConvAlgo

__all__ = ["ConvAlgo", "constants", "core"]

# Frameworks parse this to choose between spconv's interfaces.
__version__ = ADAPTERS["spconv"].version
SPCONV_VERSION_NUMBERS = [int(part) for part in __version__.split(".")]
