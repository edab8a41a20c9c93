"""The sparse layers as functions. Each serves one to four dimensions."""

from pumice.sparse._batch_norm import batch_norm
from pumice.sparse._conv_functions import conv, conv_transpose, inverse_conv, submanifold_conv
from pumice.sparse._pool import avg_pool, global_avg_pool, global_max_pool, max_pool

__all__ = [
    "avg_pool",
    "batch_norm",
    "conv",
    "conv_transpose",
    "global_avg_pool",
    "global_max_pool",
    "inverse_conv",
    "max_pool",
    "submanifold_conv",
]
