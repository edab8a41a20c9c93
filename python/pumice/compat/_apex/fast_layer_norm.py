"""apex's extension module of that name: the two kernels, without autograd."""

import torch
from torch import Tensor

from pumice.nn._internal import norm_backward, norm_forward


def ln_fwd(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Returns z, in gamma's dtype, and each row's mean and reciprocal deviation."""
    _check_matrix("ln_fwd", x)
    z, _, statistics = norm_forward(
        x, None, gamma, beta, 1, epsilon, True, gamma.dtype, False, True
    )
    return z, statistics[0], statistics[1]


def ln_bwd(
    dz: Tensor,
    x_or_z: Tensor,
    mu: Tensor | None,
    rsigma: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    memory_efficient: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns dx, dgamma, dbeta, and float32 parts, here one row each, that sum to the last two."""
    _check_matrix("ln_bwd", x_or_z)
    if memory_efficient:
        if beta is None:
            raise ValueError("ln_bwd: expected beta to be a tensor if memory_efficient, got None")
        mu = rsigma  # never read
    elif mu is None:
        raise ValueError("ln_bwd: expected mu to be a tensor unless memory_efficient, got None")
    for name, statistic in ("rsigma", rsigma), ("mu", mu):
        if statistic.shape != x_or_z.shape[:1] or statistic.dtype != torch.float32:
            raise ValueError(
                f"ln_bwd: expected {name} to be float32 of shape [{len(x_or_z)}], "
                f"got {statistic.dtype} of shape {list(statistic.shape)}"
            )
    statistics = torch.stack([mu.detach(), rsigma.detach()])
    dx, dgamma, dbeta = norm_backward(
        dz, None, None, x_or_z, statistics, gamma, beta, 1, True, memory_efficient,
        x_or_z.dtype, torch.float32, torch.float32,
    )  # fmt: skip
    assert dx is not None
    assert dgamma is not None
    assert dbeta is not None
    dtype = gamma.dtype
    return dx, dgamma.to(dtype, copy=True), dbeta.to(dtype, copy=True), dgamma[None], dbeta[None]


def _check_matrix(op: str, x: Tensor) -> None:
    if x.dim() != 2:
        raise ValueError(f"{op}: expected x to be of shape [rows, width], got {list(x.shape)}")
