"""The second half of a step: the update of weights and moments, by one kernel for each batch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pumice import _C
from pumice._engine import clipping
from pumice._engine.clipping import Controls
from pumice._engine.slots import Batch
from pumice._tracing import refuse_tracing


class _Launch(NamedTuple):
    """A batch that has passed its checks."""

    batch: Batch
    step: _C.PreparedStep
    workspace: Tensor
    clip_factors: Tensor | None


@torch.no_grad()
def apply(op: str, batches: Sequence[Batch], controls: Controls) -> None:
    """Unscales, clips and updates. Every batch is checked before any is written."""
    refuse_tracing(op)
    launches = [_prepare(op, batch, controls) for batch in batches if batch.slots]
    for launch in launches:
        if launch.batch.clipping.percentile < 100:
            _clip_by_percentile(launch, controls)
    trust_sums = _trust_sums(launches)
    for index, launch in enumerate(launches):
        if launch.batch.own_step:
            launch.batch.own_step(launch.batch, controls, launch.clip_factors)
            continue
        # Before the kernel has pushed thousands of tensors' headers out of the cache.
        mastered = _tell_autograd(launch.batch)
        launch.step.run(launch.workspace, trust_sums.get(index))
        for parameter, master in mastered:
            parameter.copy_(master)


def _prepare(op: str, batch: Batch, controls: Controls) -> _Launch:
    device, factors = batch.device, None
    if batch.clipping.max_norm is not None:
        factors = _on(device, controls.clip_factors[batch.clipping.group])
    if batch.clipping.percentile < 100:
        ones = torch.ones(len(batch.slots), dtype=torch.float32, device=device)
        factors = ones if factors is None else ones * factors
    entries = [
        (
            s.weight,
            g,
            s.noise_key,
            s.step,
            s.read_moments(s.state),
            s.update_norm,
            *s.weight_parts,
        )
        for s, g in zip(batch.slots, batch.gradients, strict=True)
    ]
    lr, scale, skip = (_on(device, x) for x in (batch.lr, controls.loss_scale, controls.skipped))
    step = _C.prepare_step(op, batch.options, entries, lr, scale, skip, factors)
    return _Launch(batch, step, clipping.workspace(step, device), factors)


def _clip_by_percentile(launch: _Launch, controls: Controls) -> None:
    """It writes the histories, and so is no part of `measure`."""
    batch, factors = launch.batch, launch.clip_factors
    assert factors is not None
    assert controls.skipped is not None
    steps = [
        s.step + 1 if isinstance(s.step, Tensor) else torch.full((), s.step, device=batch.device)
        for s in batch.slots
    ]
    _, own = clipping.percentile_factors(
        torch.stack([controls.squared_norms[slot] for slot in batch.slots]),
        [slot.norm_history for slot in batch.slots if slot.norm_history is not None],
        torch.stack(steps),
        batch.clipping.percentile,
        controls.skipped.to(batch.device),
    )
    torch.minimum(factors, own, out=factors)


def _trust_sums(launches: Sequence[_Launch]) -> dict[int, Tensor]:
    """For shards with a trust ratio, the squared norms of their whole weights and updates."""
    sums = {}
    for index, (batch, step, workspace, _) in enumerate(launches):
        if batch.has_shards and batch.options.trust != _C.Trust.none:
            sums[index] = workspace.new_empty((len(batch.slots), 2), dtype=torch.float64)
            step.measure(sums[index], workspace)
    if not sums:
        return {}
    own, exchange = list(sums.values()), clipping.exchange_for(launches[i].batch for i in sums)
    totals = exchange.over_shards(clipping.joined(own))
    return dict(zip(sums, clipping.split_like(totals, own), strict=True))


def _tell_autograd(batch: Batch) -> list[tuple[Tensor, Tensor]]:
    """Marks what the kernel writes. Returns the parameters that then take their masters' values."""
    written, mastered = [slot.weight for slot in batch.slots], []
    for slot in batch.slots:
        if slot.parameter is None:
            continue
        if slot.master is None:
            written.append(slot.parameter)
        else:
            mastered.append((slot.parameter, slot.master))
    if batch.has_shards:
        written += [s.shard.parameter for s in batch.slots if s.shard and not s.shard.idle]
    torch.autograd.graph.increment_version(written)
    return mastered


def _on(device: torch.device, value: Tensor | None) -> Tensor | None:
    return None if value is None else value.detach().to(device, torch.float32)
