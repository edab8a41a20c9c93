"""Pumice trains models in less memory and time, on CPUs and NVIDIA GPUs."""

from typing import TYPE_CHECKING

from pumice import _C
from pumice._files import replacing, replacing_path

__all__ = ["prepare", "replacing", "replacing_path"]
__version__: str = _C.version()

if TYPE_CHECKING:
    from pumice.nn import prepare
else:

    def __getattr__(name: str) -> object:
        # Importing torch takes seconds, which `pumice --help` should not.
        if name != "prepare":
            raise AttributeError(f"module 'pumice' has no attribute {name!r}")
        from pumice.nn import prepare

        return prepare
