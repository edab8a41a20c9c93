"""The sparse layers as functions. Each serves one to four dimensions."""

from pumice.sparse._conv_functions import conv, conv_transpose, inverse_conv, submanifold_conv

__all__ = [
    "conv",
    "conv_transpose",
    "inverse_conv",
    "submanifold_conv",
]
