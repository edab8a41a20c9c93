from torch import Tensor

def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    output: Tensor,
    statistics: Tensor,
    scale: float,
    causal: bool,
    window: int,
    dropout: float,
    seed: int,
    grad_output: Tensor | None,
    grad_query: Tensor | None,
    grad_key: Tensor | None,
    grad_value: Tensor | None,
    /,
) -> None: ...
