"""Gradient norms, and the factors that clipping derives from them."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from pumice import _C
from pumice._tracing import refuse_tracing
from pumice.optim import _shards, _wrappers
from pumice.optim._exchange import Exchange

HISTORY_LENGTH = 100
TORCH_EPSILON = 1e-6


def workspace(work: _C.PreparedStep | _C.PreparedGradients, device: torch.device) -> Tensor:
    return torch.empty(work.workspace_bytes(), dtype=torch.uint8, device=device)


def sum_squares(op: str, gradients: list[Tensor]) -> Tensor:
    """One float64 for each tensor. All are on one device."""
    device = gradients[0].device
    work = _C.prepare_gradients(op, gradients, False)
    sums = torch.empty(len(gradients), dtype=torch.float64, device=device)
    work.sum_squares(sums, workspace(work, device))
    return sums


def clip_factor(norm: Tensor, max_norm: float, epsilon: float = TORCH_EPSILON) -> Tensor:
    return (max_norm / (norm + epsilon)).clamp(max=1)


def percentile_factors(
    squares: Tensor, histories: Sequence[Tensor], steps: Tensor, percentile: int, skipped: Tensor
) -> tuple[Tensor, Tensor]:
    """Records each tensor's squared norm, unless `skipped`; returns thresholds and factors.

    A history is filled by its first norm, and takes no norm of zero. Zeros, as from a LoRA matrix's
    first gradient or an idle expert, would make the threshold zero and hold the tensor still.
    """
    old = torch.stack(list(histories))
    # Rounded as the history is, so that a norm is never clipped to itself.
    rounded = squares.float()
    norms = torch.where(rounded.isinf(), squares.sqrt().float(), rounded.sqrt())
    squares = rounded.clamp(max=torch.finfo(torch.float32).max)[:, None]
    slots = torch.arange(HISTORY_LENGTH, device=old.device)
    replaced = (slots == steps[:, None] % HISTORY_LENGTH) | (old == 0).all(dim=1, keepdim=True)
    new = torch.where(replaced & ~skipped & (squares > 0), squares, old)
    torch._foreach_copy_(list(histories), list(new.unbind()))
    thresholds = new.sort(dim=1).values[:, percentile].sqrt()
    return thresholds, torch.where(norms > thresholds, thresholds / norms, 1.0)


@_disable_dynamo
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales gradients in place so that their joint norm is at most `max_norm`; returns the norm.

    As `torch.nn.utils.clip_grad_norm_`, except that the norm is always float32, and that gradients
    are left alone if it is not finite. `foreach` only chooses among torch's implementations.
    DTensor parameters may be mixed with plain ones; the norm is of them all, and is a plain tensor.
    """
    op = "clip_grad_norm_"
    refuse_tracing(op)
    max_norm, norm_type = float(max_norm), float(norm_type)
    if not max_norm >= 0:
        raise ValueError(f"{op}: expected max_norm not to be negative, got {max_norm}")
    if not norm_type > 0:
        raise ValueError(f"{op}: expected norm_type to be positive, got {norm_type}")
    owners: dict[torch.device, list[Tensor]] = {}
    by_device: dict[torch.device, list[Tensor]] = {}
    # A parameter that is listed twice counts, and is scaled, once.
    parameters = dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters)
    _wrappers.check_not_sliced(op, "the norm", parameters)
    for parameter in parameters:
        gradient = parameter.grad
        if gradient is None and _shards.may_step_elsewhere(parameter):
            gradient = torch.empty(0, dtype=torch.float32, device=parameter.device)
        if gradient is not None:
            device = gradient.device
            owners.setdefault(device, []).append(parameter)
            by_device.setdefault(device, []).append(_shards.local(gradient))
    if not by_device:
        return torch.zeros((), dtype=torch.float32)

    lists = {device: _C.prepare_gradients(op, each, True) for device, each in by_device.items()}
    home = next(iter(by_device))
    if any(_shards.is_distributed(owner) for each in owners.values() for owner in each):
        norms = _global_norms(op, list(owners.values()), norm_type, home)
    else:
        norms = torch.cat([_norms(op, each, norm_type).to(home) for each in by_device.values()])
    norm: Tensor = torch.linalg.vector_norm(norms, norm_type).float()
    if error_if_nonfinite and not math.isfinite(norm):
        raise RuntimeError(f"{op}: the gradients' norm is non-finite ({float(norm)})")

    factor = torch.where(norm.isfinite(), clip_factor(norm, max_norm), 1.0)
    for device, work in lists.items():
        work.scale(factor.to(device), workspace(work, device))
        torch.autograd.graph.increment_version(by_device[device])
    return norm


def _global_norms(
    op: str, owners: list[list[Tensor]], norm_type: float, home: torch.device
) -> Tensor:
    """The norm of each parameter's whole gradient. `owners` has a list for each device."""
    shards: list[_shards.Shard | None] = []
    gradients: list[list[Tensor]] = []
    for parameters in owners:
        gradients.append([])
        for parameter in parameters:
            shard, gradient = None, parameter.grad
            if _shards.is_distributed(parameter):
                shard, _, gradient = _shards.unwrap(op, parameter, gradient)
            assert gradient is not None
            shards.append(shard)
            gradients[-1].append(gradient)
    exchange = Exchange(shards)
    exchange.complete([gradient for each in gradients for gradient in each])
    norms = torch.cat([_norms(op, each, norm_type).to(home) for each in gradients])[:, None]
    if norm_type == math.inf:
        # A collective's maximum may drop a NaN.
        return exchange.over_shards(norms.nan_to_num(math.inf, math.inf), largest=True)
    return exchange.over_shards(norms.double() ** norm_type) ** (1 / norm_type)


def _norms(op: str, gradients: list[Tensor], norm_type: float) -> Tensor:
    if norm_type == 2:
        return sum_squares(op, gradients).sqrt()
    filled = [each if each.numel() else each.new_zeros(1) for each in gradients]
    return torch.stack(
        [torch.linalg.vector_norm(each, norm_type, dtype=torch.float32) for each in filled]
    )
