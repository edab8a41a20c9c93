"""Muon's step of a batch of matrices, from two SGD steps of the engine for each.

The first advances the momentum and steps a weight of zeros, which then holds the direction. The
second takes that direction, orthogonalized, as the gradient of the real weight.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pumice import _engine, _memory, _torch
from pumice._engine import Batch, Clipping, Controls, Slot, formats, rules, shards
from pumice.optim.checkpoint import sharded

# The factor on the rate, from a matrix's rows and columns.
RATE_FACTORS: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
# Makes the engine multiply a gradient by its clip group's factor.
_SCALED = Clipping(max_norm=1.0)

_has_cpu_products = functools.cache(_torch.has_cpu_products)


@dataclass(frozen=True)
class OrthogonalStep:
    op: str
    coefficients: tuple[float, float, float]
    iterations: int
    eps: float
    adjust_lr_fn: str | None

    def __call__(self, batch: Batch, controls: Controls, clip_factors: Tensor | None) -> None:
        op = self.op
        own: Any = batch.options  # its stub lists none of the rules' settings
        look_ahead = {"momentum": own.momentum, "nesterov": own.nesterov, "maximize": own.maximize}
        first = Batch(rules.step_options(op, "SGD", look_ahead, lr=1.0), batch.device, _SCALED)
        decay = {"weight_decay": own.weight_decay, "decoupled_weight_decay": True}
        # The first step leaves the direction negated.
        options = rules.step_options(op, "SGD", {}, lr=own.lr, maximize=True, **decay)
        second = Batch(options, batch.device, _SCALED, batch.lr)
        one = torch.ones((), dtype=torch.float32, device=batch.device)
        # Torch's momentum is an average, where SGD's is a sum.
        shares = (1 - own.momentum) * (one if clip_factors is None else clip_factors)
        shares = shares.expand(len(batch.slots))
        for slot, gradient, share in zip(batch.slots, batch.gradients, shares, strict=True):
            if slot.shard and slot.shard.idle:
                # Other ranks may have a gradient, and wait for this one's part.
                parameter = slot.shard.parameter
                _whole(torch.zeros_like(shards.local(parameter), dtype=torch.float32), parameter)
                continue
            # The first step advances the count, and the second must round as the same step.
            step = slot.step.clone() if isinstance(slot.step, Tensor) else slot.step
            direction = _memory.empty(slot.weight, slot.weight.shape, torch.float32).zero_()
            scratch = Slot(direction, slot.noise_key, slot.step, slot.state, slot.read_moments)
            self._apply(first, scratch, gradient, share, controls)
            update, factor = self._update(direction, slot.shard and slot.shard.parameter)
            weight = replace(slot, step=step, read_moments=formats.moment_reader(()))
            self._apply(second, weight, update, factor * one, Controls(skipped=controls.skipped))

    def _apply(
        self, batch: Batch, slot: Slot, gradient: Any, factor: Tensor, controls: Controls
    ) -> None:
        scaled = replace(controls, clip_factors={_SCALED.group: factor})
        _engine.apply(self.op, [replace(batch, slots=[slot], gradients=[gradient])], scaled)

    def _update(self, direction: Tensor, sharded_parameter: Any) -> tuple[Tensor, float]:
        """This rank's part of the orthogonalized direction, and the factor on the rate."""
        whole = direction if sharded_parameter is None else _whole(direction, sharded_parameter)
        if not whole.numel():
            return direction, 1.0
        update = self._orthogonalized(whole)
        if sharded_parameter is not None:
            update = sharded.own_part(self.op, sharded_parameter, update).to(direction.device)
        return update, RATE_FACTORS[self.adjust_lr_fn](*whole.shape)

    def _orthogonalized(self, matrix: Tensor) -> Tensor:
        """The Newton-Schulz iteration. It may overwrite the float32 `matrix`.

        Every product is given its `out`, which also keeps autocast away from it.
        """
        a, b, c = self.coefficients
        # Torch emulates bfloat16 products at a tenth of float32's rate, or far less.
        is_narrow = not matrix.is_cpu or _has_cpu_products(torch.bfloat16)
        x = matrix.bfloat16() if is_narrow else matrix
        x.div_(x.norm().clamp(min=self.eps))
        is_tall, side = len(x) > x.shape[1], min(x.shape)
        gram, polynomial = (_memory.empty(x, (side, side)) for _ in range(2))
        spare = _memory.empty(x, x.shape)
        for _ in range(self.iterations):
            # A tall matrix keeps its layout, since the kernel is slower on a transposed gradient.
            torch.mm(*((x.T, x) if is_tall else (x, x.T)), out=gram)
            torch.addmm(gram, gram, gram, beta=b, alpha=c, out=polynomial)
            torch.addmm(x, *((x, polynomial) if is_tall else (polynomial, x)), beta=a, out=spare)
            x, spare = spare, x
        return x


def _whole(part: Tensor, parameter: Any) -> Tensor:
    from torch.distributed.tensor import DTensor

    layout = {"shape": parameter.shape, "stride": (parameter.shape[1], 1)}
    spread = DTensor.from_local(part, parameter.device_mesh, parameter.placements, **layout)
    return shards.whole(spread).contiguous()
