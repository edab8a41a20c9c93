import math
from collections.abc import Iterable

from torch import Tensor

from pumice import fp8


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """As `pumice.fp8.clip_grad_norm_`, but a `max_norm` of zero or less only measures."""
    limit = math.inf if max_norm <= 0 else max_norm
    norm: Tensor = fp8.clip_grad_norm_(parameters, limit, norm_type, error_if_nonfinite)
    return norm
