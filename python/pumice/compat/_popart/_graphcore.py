"""The losses of the domain ai.graphcore, which the files that PopART wrote hold."""

from collections.abc import Callable

import torch
from torch import Tensor

from pumice.graph._internal import Kernel, Op, log_of_probabilities, operator

DOMAIN = "ai.graphcore"

_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "Mean": torch.mean,
    "Sum": torch.sum,
    "None": torch.clone,
}


@operator("IdentityLoss", domain=DOMAIN)
def identity_loss(op: Op) -> Kernel:
    return _REDUCTIONS[op.choice("reduction", *_REDUCTIONS)]


@operator("L1", domain=DOMAIN)
def l1_loss(op: Op) -> Kernel:
    reduce, factor = identity_loss(op), float(op["lambda"])
    return lambda x: factor * reduce(x.abs())


@operator("Nll", domain=DOMAIN, fixed=(1,))
def likelihood_loss(op: Op) -> Kernel:
    """Classes lie along the last axis. A mean is over the labels that are not ignored."""
    reduction, ignored = op.choice("reduction", *_REDUCTIONS), op.get("ignoreIndex")
    takes_logarithms = op.get("inputIsLogProbability")

    def run(x: Tensor, labels: Tensor) -> Tensor:
        if x.shape[:-1] != labels.shape:
            raise ValueError(
                f"expected labels of shape {list(x.shape[:-1])}, got {list(labels.shape)}"
            )
        labels = labels.long()
        counted = (
            torch.ones_like(labels, dtype=torch.bool) if ignored is None else labels != ignored
        )
        picked = x.gather(-1, labels.where(counted, 0).unsqueeze(-1)).squeeze(-1)
        losses = -(picked if takes_logarithms else log_of_probabilities(picked)).where(counted, 0)
        if reduction != "None":
            losses = losses.sum() / (counted.sum().clamp(min=1) if reduction == "Mean" else 1)
        return losses.to(x.dtype)

    return run
