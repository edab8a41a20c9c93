"""The layers of a transformer, as functions that need less memory and time than torch's.

- `linear`, and `lora_linear`, which adds a low-rank adapter.
- `linear_cross_entropy`: the last layer and the loss together, without all the logits.
- `swiglu`, the gate of a feed-forward block, and `rope`, the rotary position embedding.
- `attention`: torch's `scaled_dot_product_attention`, with a sliding window.
- `layer_norm` and `rms_norm`, and `add_layer_norm` and `add_rms_norm`, which first add a residual.

Each has torch's arguments where torch has the function. Tensors are float32, bfloat16 or float16,
and sums are float32. All work with autograd, autocast, checkpointing and `torch.compile`.
"""

from pumice.nn._attention import attention
from pumice.nn._cross_entropy import linear_cross_entropy
from pumice.nn._linear import linear, lora_linear
from pumice.nn._norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from pumice.nn._rope import rope
from pumice.nn._swiglu import swiglu

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "lora_linear",
    "rms_norm",
    "rope",
    "swiglu",
]
