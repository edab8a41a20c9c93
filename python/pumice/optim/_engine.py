"""Runs one optimizer step on the native engine, for the native classes and the adapters alike.

An entry describes one parameter, as a plain tuple since a step may have thousands:

    (weight, gradient, identity, step, [moment, ...], squared_update_norm or None)

`identity` keys the rounding noise. `step` is an int64 counter on the device, which the engine
advances, or this step's number from 1. Moments come in the order that src/optim/rules.h gives:

    float32 values alone: every tuple adds to the garbage collector's work
    (codec, values, scales or None)
    (codec, values, scales or None, table or None, block_size, paged)

For scaled tensors, the gradient may be a named tuple (payload, encoding, scale) that has a
`device`, and the entry may go on with the weight's scale and amax.
"""

import contextlib
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pumice import _C
from pumice._tracing import refuse_tracing
from pumice.optim import _clipping, _shards
from pumice.optim._exchange import Exchange
from pumice.optim._wrappers import Peers

Entry = tuple[Any, ...]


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
    # By index, the entries that are one rank's part of a DTensor.
    shards: dict[int, _shards.Shard] = field(default_factory=dict)

    @property
    def clips(self) -> bool:
        return self.max_grad_norm is not None or self.percentile < 100

    def add_idle(self, op: str, parameter: Any, moment_count: int) -> None:
        """An empty entry for a DTensor without a gradient, so that all ranks' collectives match."""
        self.shards[len(self.entries)], nothing, _ = _shards.unwrap(op, parameter, None)
        moments = [nothing] * moment_count
        self.entries.append((nothing, nothing, 0, 1, moments, None))
        if self.percentile < 100:
            self.histories.append(nothing.new_zeros(_clipping.HISTORY_LENGTH))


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


@contextlib.contextmanager
def errors_named(op: str) -> Iterator[None]:
    """For checks of settings that do not know whose they are."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{op}: {error}") from None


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


def plain_gradient(op: str, parameter: Tensor) -> Tensor | None:
    """`dense_gradient` for the adapters, whose originals' checkpoints have no room for shards."""
    if type(parameter) is not torch.nn.Parameter and _shards.is_distributed(parameter):
        raise ValueError(
            f"{op}: this adapter cannot step a DTensor; under FSDP2 or tensor parallelism use the "
            "rule's class in pumice.optim, such as pumice.optim.AdamW"
        )
    return dense_gradient(op, parameter)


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
    peers: Peers | None = None,
) -> StepReport:
    """Unscales, clips and updates. Every batch is checked before any is written."""
    refuse_tracing(op)
    batches = [batch for batch in batches if batch.entries]
    sharded = any(batch.shards for batch in batches)
    clips = peers is not None or any(batch.clips for batch in batches)
    decides = clips or (sharded and found_inf is not None)
    devices = {batch.device for batch in batches}
    scales = {device: _single(grad_scale, device) for device in devices}
    # These and the factors are filled once all is known to be in order.
    skips = {d: _empty(1, d) if decides else _single(found_inf, d) for d in devices}
    factors = [_empty(len(b.entries), b.device) if b.clips else None for b in batches]
    steps = [
        _C.prepare_step(op, b.options, b.entries, b.lr, scales[b.device], skips[b.device], factor)
        for b, factor in zip(batches, factors, strict=True)
    ]
    spaces = [
        _clipping.workspace(step, batch.device) for step, batch in zip(steps, batches, strict=True)
    ]

    exchange = _exchange_for(batches) if sharded else None
    report = StepReport(skipped=found_inf if batches else None)
    if clips:
        squares, flag = _squares(op, batches, grad_scale, found_inf, exchange)
        report = _norms(batches, squares, flag, peers)
        _fill_factors(batches, factors, squares, report)
    elif exchange is not None and found_inf is not None:
        gradients = _gradients(batches)
        nothing = found_inf.new_zeros(len(gradients), dtype=torch.float64)
        _, report.skipped = exchange.complete_and_total(gradients, nothing, found_inf)
    elif exchange is not None:
        exchange.complete(_gradients(batches))
    if decides:
        for skip in skips.values():
            assert skip is not None
            assert report.skipped is not None
            skip.copy_(report.skipped)

    trust_sums = _trust_sums(batches, steps, spaces) if sharded else {}
    for index, (batch, step, space) in enumerate(zip(batches, steps, spaces, strict=True)):
        if index in trust_sums:
            step.run(space, trust_sums[index])
        else:
            step.run(space)
        written = [entry[0] for entry in batch.entries]
        written += [shard.parameter for shard in batch.shards.values() if not shard.idle]
        torch.autograd.graph.increment_version(written)
    return report


def _exchange_for(batches: Iterable[Batch]) -> Exchange:
    return Exchange([b.shards.get(i) for b in batches for i in range(len(b.entries))])


def _gradients(batches: Iterable[Batch]) -> list[Any]:
    return [entry[1] for batch in batches for entry in batch.entries]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat([each.to(parts[0].device) for each in parts])


def _split_like(joined: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    pieces = joined.split([len(each) for each in parts])
    return [piece.to(each.device) for piece, each in zip(pieces, parts, strict=True)]


def _trust_sums(
    batches: Sequence[Batch], steps: Sequence[_C.PreparedStep], spaces: Sequence[Tensor]
) -> dict[int, Tensor]:
    """For each batch that needs them, the squared norms of its whole weights and updates."""
    chosen = [i for i, b in enumerate(batches) if b.shards and b.options.trust != _C.Trust.none]
    if not chosen:
        return {}
    sums = [spaces[i].new_empty((len(batches[i].entries), 2), dtype=torch.float64) for i in chosen]
    for index, each in zip(chosen, sums, strict=True):
        steps[index].measure(each, spaces[index])
    totals = _exchange_for(batches[index] for index in chosen).over_shards(_joined(sums))
    return dict(zip(chosen, _split_like(totals, sums), strict=True))


def _squares(
    op: str,
    batches: Sequence[Batch],
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
    exchange: Exchange | None,
) -> tuple[list[Tensor], Tensor | None]:
    """The squared norm of each whole, unscaled gradient, and whether someone wants to skip."""

    def measure(gradients: list[Tensor]) -> Tensor:
        squares = _clipping.sum_squares(op, gradients)
        return squares if grad_scale is None else squares / grad_scale.to(squares).square()

    def measure_anywhere(gradients: list[Tensor]) -> Tensor:
        return _joined([measure(list(run)) for _, run in groupby(gradients, lambda g: g.device)])

    squares = [measure(_gradients([batch])) for batch in batches]
    if exchange is None:
        return squares, found_inf
    own = _joined(squares)
    # The sums carry a shard's overflow to all ranks, but not that of one replica alone.
    flag = _either(~own.sum().isfinite(), found_inf)
    totals, flag = exchange.complete_and_total(_gradients(batches), own, flag, measure_anywhere)
    return _split_like(totals, squares), flag


def _either(flag: Tensor, other: Tensor | None) -> Tensor:
    return flag if other is None else flag | other.to(flag.device).bool().reshape(())


def _norms(
    batches: Sequence[Batch], squares: Sequence[Tensor], flag: Tensor | None, peers: Peers | None
) -> StepReport:
    home = batches[0].device if batches or not peers else torch.device(peers.device_type)
    totals = [each.sum().to(home) for each in squares]
    members: dict[str, list[Tensor]] = {name: [] for name in peers.clip_groups} if peers else {}
    for batch, total in zip(batches, totals, strict=True):
        if batch.max_grad_norm is not None:
            members.setdefault(batch.clip_group, []).append(total)

    def total_of(chosen: list[Tensor]) -> Tensor:
        if not chosen:
            return torch.zeros((), dtype=torch.float64, device=home)
        return sum(chosen[1:], chosen[0])

    sums = [total_of(chosen) for chosen in (totals, *members.values())]
    if peers:
        shared = torch.stack([*sums, _either(~sums[0].isfinite(), flag).double()])
        shared = shared.to(peers.device_type)
        dist.all_reduce(shared, group=peers.group)
        *sums, flag = shared.to(home).unbind()
    grad_norm, *norms = (each.sqrt().float() for each in sums)
    skipped = _either(~grad_norm.isfinite(), flag)
    return StepReport(skipped, grad_norm, dict(zip(members, norms, strict=True)))


def _fill_factors(
    batches: Sequence[Batch],
    factors: Sequence[Tensor | None],
    squares: Sequence[Tensor],
    report: StepReport,
) -> None:
    assert report.skipped is not None
    for batch, factor, each in zip(batches, factors, squares, strict=True):
        if factor is None:
            continue
        if batch.max_grad_norm is None:
            factor.fill_(1)
        else:
            norm = report.clip_group_norms[batch.clip_group]
            factor.copy_(_clipping.clip_factor(norm, batch.max_grad_norm))
        if batch.percentile < 100:
            steps = torch.stack([_step_number(entry[3], batch.device) for entry in batch.entries])
            _, own = _clipping.percentile_factors(
                each, batch.histories, steps, batch.percentile, report.skipped.to(batch.device)
            )
            torch.minimum(factor, own, out=factor)


def _step_number(step: Tensor | int, device: torch.device) -> Tensor:
    return step + 1 if isinstance(step, Tensor) else torch.full((), step, device=device)


def _empty(count: int, device: torch.device) -> Tensor:
    return torch.empty(count, dtype=torch.float32, device=device)


def _single(value: Tensor | None, device: torch.device) -> Tensor | None:
    return None if value is None else value.detach().to(device, torch.float32)
