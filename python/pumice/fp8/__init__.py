"""FP8 training: scaled tensors, a linear layer, and a call that converts a model."""

from pumice.fp8._convert import convert, export_state_dict
from pumice.fp8._linear import Linear
from pumice.fp8._quantize import amax, quantize, quantize_with_transpose
from pumice.fp8._recipe import Recipe
from pumice.fp8._tensor import ScaledTensor

__all__ = [
    "Linear",
    "Recipe",
    "ScaledTensor",
    "amax",
    "convert",
    "export_state_dict",
    "quantize",
    "quantize_with_transpose",
]
