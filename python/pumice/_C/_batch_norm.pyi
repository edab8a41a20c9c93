import enum

from torch import Tensor

batch_norm_max_channels: int

class BatchStatistics(enum.Enum):
    batch = 0
    running = 1
    recorded = 2

def batch_norm_forward(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    output: Tensor,
    coefficients: Tensor,
    next: Tensor | None,
    rows: int,
    channels: int,
    statistics: BatchStatistics,
    relu: bool,
    momentum: float,
    eps: float,
    /,
) -> None: ...
def batch_norm_backward(
    grad_output: Tensor,
    input: Tensor,
    output: Tensor | None,
    coefficients: Tensor,
    grad_input: Tensor | None,
    grad_residual: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    rows: int,
    channels: int,
    batch_statistics: bool,
    relu: bool,
    /,
) -> None: ...
