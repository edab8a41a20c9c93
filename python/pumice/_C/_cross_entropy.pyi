from torch import Tensor

def cross_entropy_measure(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    statistics: Tensor,
    first_word: int,
    logit_scale: float,
    soft_cap: float,
    /,
) -> None: ...
def cross_entropy_gradient(
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    statistics: Tensor,
    factors: Tensor,
    grad: Tensor,
    first_word: int,
    logit_scale: float,
    soft_cap: float,
    /,
) -> None: ...
