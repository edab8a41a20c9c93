"""Runs one optimizer step on the native engine, for the native classes and the adapters alike.

An entry describes one parameter, as a plain tuple since a step may have thousands:

    (weight, gradient, identity, step, [moment, ...], squared_update_norm or None)

`identity` keys the rounding noise. `step` is an int64 counter on the device, which the engine
advances, or this step's number from 1. Moments come in the order that src/optim/rules.h gives:

    (codec, values, scales or None)
    (codec, values, scales or None, table or None, block_size, paged)
"""

import contextlib
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pumice import _C
from pumice.optim import _clipping

Entry = tuple[Tensor, Tensor, int, Tensor | int, list[tuple[Any, ...]], Tensor | None]


@dataclass
class Batch:
    """Parameters that share a device and their settings."""

    options: _C.StepOptions
    device: torch.device
    entries: list[Entry] = field(default_factory=list)
    # Replaces options.lr, and is read on the device.
    lr: Tensor | None = None
    # Batches of one clip group share a norm.
    max_grad_norm: float | None = None
    clip_group: str = "default"
    # Below 100, each entry needs a history for `_clipping.percentile_factors`.
    percentile: int = 100
    histories: list[Tensor] = field(default_factory=list)

    @property
    def clips(self) -> bool:
        return self.max_grad_norm is not None or self.percentile < 100


@dataclass
class StepReport:
    """Tensors that may still be in the making on their device. Norms are before clipping."""

    skipped: Tensor | None = None
    grad_norm: Tensor | None = None
    clip_group_norms: dict[str, Tensor] = field(default_factory=dict)


def loss_from(closure: Callable[[], float] | None) -> float | None:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def step_options(**values: Any) -> _C.StepOptions:
    options = _C.StepOptions()
    for name, value in values.items():
        try:
            setattr(options, name, value.item() if isinstance(value, Tensor) else value)
        except (TypeError, RuntimeError):
            kind = "True or False" if isinstance(getattr(options, name), bool) else "a number"
            raise ValueError(f"expected {name} to be {kind}, got {value!r}") from None
    return options


def lr_of(group: Mapping[str, Any]) -> Any:
    """Some of torch's schedulers, which mark a group with `initial_lr`, end just below zero."""
    lr = group["lr"]
    on_host = isinstance(lr, numbers.Real) or (isinstance(lr, Tensor) and lr.is_cpu)
    return 0.0 if "initial_lr" in group and on_host and float(lr) < 0 else lr


def split_lr(lr: float | Tensor, device: torch.device) -> tuple[float | Tensor, Tensor | None]:
    """A Batch's two forms of lr. One on a GPU stays there: no wait, and graph replays see it."""
    if isinstance(lr, Tensor) and lr.is_cuda and device.type == "cuda":
        return 0.0, _single(lr, device)
    return lr, None


def dense_gradient(op: str, parameter: Tensor) -> Tensor | None:
    gradient = parameter.grad
    if gradient is not None and gradient.layout is not torch.strided:
        raise ValueError(
            f"{op}: expected a dense gradient, got a sparse one ({gradient.layout}); "
            "build embeddings with sparse=False"
        )
    return gradient


@contextlib.contextmanager
def scaler_released_on_error(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """GradScaler leaves its scale behind if a step raises, and a retry would divide by it twice."""
    try:
        yield
    except Exception:
        for name in ("grad_scale", "found_inf"):
            vars(optimizer).pop(name, None)
        raise


def run_step(
    op: str,
    batches: Sequence[Batch],
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> StepReport:
    """Unscales, clips and updates. Every batch is checked before any is written."""
    batches = [batch for batch in batches if batch.entries]
    clips = any(batch.clips for batch in batches)
    devices = {batch.device for batch in batches}
    scales = {device: _single(grad_scale, device) for device in devices}
    # Clipping fills these and the factors once all is known to be in order.
    skips = {d: _empty(1, d) if clips else _single(found_inf, d) for d in devices}
    factors = [_empty(len(b.entries), b.device) if b.clips else None for b in batches]
    steps = [
        _C.prepare_step(op, b.options, b.entries, b.lr, scales[b.device], skips[b.device], factor)
        for b, factor in zip(batches, factors, strict=True)
    ]
    spaces = [
        _clipping.workspace(step, batch.device) for step, batch in zip(steps, batches, strict=True)
    ]

    report = StepReport(skipped=found_inf if batches else None)
    if clips:
        report = _clip(op, batches, factors, grad_scale, found_inf)
        for skip in skips.values():
            assert skip is not None
            assert report.skipped is not None
            skip.copy_(report.skipped)

    for batch, step, space in zip(batches, steps, spaces, strict=True):
        step.run(space)
        torch.autograd.graph.increment_version([entry[0] for entry in batch.entries])
    return report


def _clip(
    op: str,
    batches: Sequence[Batch],
    factors: Sequence[Tensor | None],
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> StepReport:
    home = batches[0].device
    squares = [_clipping.sum_squares(op, [entry[1] for entry in b.entries]) for b in batches]
    if grad_scale is not None:
        squares = [each / grad_scale.to(each).square() for each in squares]
    totals = [each.sum().to(home) for each in squares]

    def norm_of(chosen: list[Tensor]) -> Tensor:
        return sum(chosen[1:], chosen[0]).sqrt().float()

    grad_norm = norm_of(totals)
    skipped = ~grad_norm.isfinite()
    if found_inf is not None:
        skipped |= found_inf.to(home).bool().reshape(())

    members: dict[str, list[Tensor]] = {}
    for batch, total in zip(batches, totals, strict=True):
        if batch.max_grad_norm is not None:
            members.setdefault(batch.clip_group, []).append(total)
    norms = {name: norm_of(chosen) for name, chosen in members.items()}

    for batch, factor, each in zip(batches, factors, squares, strict=True):
        if factor is None:
            continue
        if batch.max_grad_norm is None:
            factor.fill_(1)
        else:
            factor.copy_(_clipping.clip_factor(norms[batch.clip_group], batch.max_grad_norm))
        if batch.percentile < 100:
            steps = torch.stack([_step_number(entry[3], batch.device) for entry in batch.entries])
            _, own = _clipping.percentile_factors(
                each, batch.histories, steps, batch.percentile, skipped.to(batch.device)
            )
            torch.minimum(factor, own, out=factor)
    return StepReport(skipped, grad_norm, norms)


def _step_number(step: Tensor | int, device: torch.device) -> Tensor:
    return step + 1 if isinstance(step, Tensor) else torch.full((), step, device=device)


def _empty(count: int, device: torch.device) -> Tensor:
    return torch.empty(count, dtype=torch.float32, device=device)


def _single(value: Tensor | None, device: torch.device) -> Tensor | None:
    return None if value is None else value.detach().to(device, torch.float32)
