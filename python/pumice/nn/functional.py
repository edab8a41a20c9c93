"""torch's `layer_norm` and `rms_norm`, and forms that first add a residual.

Tensors may be float32, bfloat16 or float16, each on its own. Arithmetic is float32, and the output
is rounded once, to the input's dtype. Under autocast the output has the dtype that torch's has.

With `memory_efficient`, the backward pass works from the output, which the next layer usually
keeps anyway, and the input can be freed. It divides by the weight, which must have no zeros.
"""

from pumice.nn._norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from pumice.nn._rope import rope
from pumice.nn._swiglu import swiglu

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "layer_norm",
    "rms_norm",
    "rope",
    "swiglu",
]
