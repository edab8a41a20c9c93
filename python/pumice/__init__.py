"""Pumice trains models in less memory and time, on CPUs and NVIDIA GPUs."""

from pumice import _C

__version__: str = _C.version()
