"""NVIDIA apex's normalization layers and fused optimizers, on Pumice. See docs/norm.md."""

from pumice.compat._apex import normalization, optimizers

__all__ = ["normalization", "optimizers"]
