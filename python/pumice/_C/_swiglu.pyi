from torch import Tensor

def swiglu_forward(gate: Tensor, up: Tensor | None, output: Tensor, activation: str, /) -> None: ...
def swiglu_backward(
    gate: Tensor,
    up: Tensor | None,
    grad_output: Tensor,
    grad_gate: Tensor | None,
    grad_up: Tensor | None,
    activation: str,
    /,
) -> None: ...
