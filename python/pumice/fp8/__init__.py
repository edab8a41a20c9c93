"""FP8 training: scaled tensors, a linear layer, a call that converts a model, and an optimizer."""

from pumice.fp8._convert import convert, export_state_dict
from pumice.fp8._linear import Linear
from pumice.fp8._loss_scale import LossScale
from pumice.fp8._optim import AdamW
from pumice.fp8._quantize import amax, quantize, quantize_with_transpose
from pumice.fp8._recipe import Recipe
from pumice.fp8._tensor import ScaledTensor
from pumice.optim import clip_grad_norm_

__all__ = [
    "AdamW",
    "Linear",
    "LossScale",
    "Recipe",
    "ScaledTensor",
    "amax",
    "clip_grad_norm_",
    "convert",
    "export_state_dict",
    "quantize",
    "quantize_with_transpose",
]
