"""Fast layers, and `prepare`, which puts them into a model."""

from pumice.nn import functional
from pumice.nn._convert import convert_norms
from pumice.nn._modules import LayerNorm, RMSNorm
from pumice.nn._prepare import prepare

__all__ = ["LayerNorm", "RMSNorm", "convert_norms", "functional", "prepare"]
