"""apex's gradient clipping: a kernel for the 2-norm, and torch's function for the rest."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pumice import optim


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    has_kernel = float(norm_type) == 2 and all(p.dtype != torch.float64 for p in parameters)
    clip = optim.clip_grad_norm_ if has_kernel else torch.nn.utils.clip_grad_norm_
    norm: Tensor = clip(parameters, max_norm, norm_type, error_if_nonfinite)
    return norm
