"""ONNX's operators in torch, a module for each group."""

from pumice.graph._ops import (  # noqa: F401 (importing registers)
    activation,
    arithmetic,
    attention,
    control,
    convolution,
    creation,
    indexing,
    layout,
    linear,
    loss,
    normalization,
    pooling,
    random,
    recurrent,
    reduction,
    resize,
)
from pumice.graph._ops.registry import (
    FUSED,
    Kernel,
    Op,
    Target,
    Unsupported,
    build,
    definition,
    is_supported,
    operator,
    supported_operators,
)

__all__ = [
    "FUSED",
    "Kernel",
    "Op",
    "Target",
    "Unsupported",
    "build",
    "definition",
    "is_supported",
    "operator",
    "random",
    "supported_operators",
]
