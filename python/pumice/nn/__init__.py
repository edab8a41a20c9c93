"""LayerNorm and RMSNorm at the speed of memory."""

from pumice.nn import functional
from pumice.nn._convert import convert_norms
from pumice.nn._modules import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "RMSNorm", "convert_norms", "functional"]
