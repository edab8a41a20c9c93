from torch import Tensor

def sparse_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    output: Tensor,
    tables: list[Tensor],
    orders: list[Tensor | None],
    mirrored: bool,
    implicit: bool,
    allow_tf32: bool,
    /,
    relu: bool = False,
) -> None: ...
def sparse_conv_weight_gradient(
    input: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    tables: list[Tensor],
    orders: list[Tensor | None],
    mirrored: bool,
    implicit: bool,
    allow_tf32: bool,
    /,
) -> None: ...
def sparse_conv_bias_gradient(grad_output: Tensor, grad_bias: Tensor, /) -> None: ...
def simt_multiplications() -> int: ...
