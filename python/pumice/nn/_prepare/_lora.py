"""The forward pass of PEFT's plain LoRA layer, without its float32 copies of the input."""

from typing import Any

import torch
from torch import Tensor

from pumice._op import autocast_dtype
from pumice._swap import runs_changed_forward
from pumice.nn import functional
from pumice.nn._linear import _linear
from pumice.nn._prepare._conditions import can_multiply, has_kernels, is_unobserved


def fused_lora(layer: Any, x: Tensor) -> Tensor | None:
    """None unless one plain adapter is all that PEFT's forward would add now."""
    if layer.disable_adapters or layer.merged:
        return None
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(names) != 1 or names[0] in getattr(layer, "lora_variant", names):
        return None
    name = names[0]
    base, a, b = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    rate, scaling = _dropout_rate(layer.lora_dropout[name]), layer.scaling[name]
    if not (
        all(_is_plain_linear(each) for each in (base, a, b))
        and a.bias is None
        and b.bias is None
        and rate is not None
        and isinstance(scaling, int | float)
        and can_multiply(x, base.weight, base.bias)
        and has_kernels(x, a.weight, b.weight)
        and x.is_cpu
    ):
        return None
    weight = base._pumice_matrix()
    if rate == 0:
        return functional.lora_linear(x, weight, base.bias, a.weight, b.weight, scaling)
    output = functional.linear(x, weight, base.bias)
    # Scaling after the product keeps the dropped input exact in its own dtype.
    kept = x * torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - rate)
    reduced = _linear(kept, a.weight, None, autocast_dtype(a.weight)) * (scaling / (1 - rate))
    return output + functional.linear(reduced, b.weight).to(output.dtype)


def _is_plain_linear(module: Any) -> bool:
    is_linear = hasattr(type(module), "_pumice_matrix")
    return is_linear and runs_changed_forward(module) and is_unobserved(module)


def _dropout_rate(module: Any) -> float | None:
    if not is_unobserved(module):
        return None
    if type(module) is torch.nn.Dropout and module.p < 1:
        return module.p if module.training else 0
    return 0 if type(module) is torch.nn.Identity else None
