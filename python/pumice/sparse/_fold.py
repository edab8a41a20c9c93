"""Folds a BatchNorm in `eval()`, and its ReLU, into the convolution before it.

A container offers the fold for one call of a plain layer, and `convolve_groups` takes it. There
every kind of weight has one layout. The folded weight is made for that call only, from the present
values, so it cannot be out of date.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from pumice._op import autocast_dtype, belongs_to_torch
from pumice.sparse._batch_norm import can_fuse, is_direct

_offered: ContextVar["Fold | None"] = ContextVar("fold", default=None)


@dataclass
class Fold:
    norm: Any
    relu: bool
    taken: bool = False

    def offer_to(self, layer: Callable[[Any], Any], input: Any) -> Any:
        token = _offered.set(self)
        try:
            return layer(input)
        finally:
            _offered.reset(token)

    def into(self, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """`weight` is [groups, outputs a group, taps, inputs a group]."""
        norm = self.norm
        scale = (norm.running_var.float() + norm.eps).rsqrt_()
        if norm.weight is not None:
            scale *= norm.weight
        mean = norm.running_mean.float()
        shift = (-mean if bias is None else bias - mean) * scale
        if norm.bias is not None:
            shift += norm.bias
        scaled = weight * scale.view(*weight.shape[:2], 1, 1)
        return scaled.to(weight.dtype), shift.to(weight.dtype)


def may_fold(norm: Any) -> bool:
    if is_dynamo_compiling() or torch.is_grad_enabled():
        return False
    return not norm.training and norm.running_mean is not None


def take_fold(features: Tensor, weight: Tensor, bias: Tensor | None, map: Any) -> Fold | None:
    """The fold on offer, if there is one and it suits this convolution."""
    fold = None if is_dynamo_compiling() else _offered.get()
    if fold is None or belongs_to_torch(features, weight, bias) or not is_direct(features):
        return None
    groups, outputs, taps, inputs = weight.shape
    dtype = autocast_dtype(weight)
    # Scaled weights can leave float16's range. And few rows are sooner scaled than the weight is.
    if dtype == torch.float16 or len(map.output) < taps * inputs:
        return None
    if bias is not None and autocast_dtype(bias) != dtype:
        return None
    fold.taken = can_fuse(features.new_empty((1, groups * outputs), dtype=dtype), fold.norm)
    return fold if fold.taken else None
