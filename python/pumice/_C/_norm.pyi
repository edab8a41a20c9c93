from torch import Tensor

def norm_forward(
    input: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    output: Tensor,
    sum: Tensor | None,
    statistics: Tensor | None,
    width: int,
    eps: float,
    centered: bool,
    round_each_step: bool,
    /,
) -> None: ...
def norm_backward(
    grad_output: Tensor,
    grad_sum: Tensor | None,
    saved: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    grad_input: Tensor | None,
    grad_weight: Tensor | None,
    grad_bias: Tensor | None,
    width: int,
    centered: bool,
    from_output: bool,
    /,
) -> None: ...
