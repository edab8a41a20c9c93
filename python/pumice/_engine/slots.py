"""What a front end hands to the engine: a slot for each parameter, in batches."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pumice import _C
from pumice._engine import shards
from pumice._engine.formats import MomentReader, State, gradient_operand, moment_reader

WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# The number of squared norms that percentile clipping remembers for a tensor.
HISTORY_LENGTH = 100


@dataclass(slots=True, eq=False)
class Slot:
    """One parameter's part in a step. It stays good for as long as its state keeps its form."""

    # What the kernel updates.
    weight: Tensor
    # Keys the rounding noise. Parameters differ in it, and the replicas of one agree.
    noise_key: int = 0
    # An int64 counter on the device, which the kernel advances, or else this step's number from 1.
    step: Tensor | int = 1
    # Moments are looked up at each step, so that those that a framework offloads are freed.
    state: State = field(default_factory=dict)
    read_moments: MomentReader = moment_reader(())  # noqa: RUF009
    # For percentile clipping.
    norm_history: Tensor | None = None
    # Receives the update's squared norm.
    update_norm: Tensor | None = None
    # A 24-bit weight's remainders, or the scale and amax of a float16 weight that has them.
    weight_parts: tuple[Tensor, ...] = ()
    # The model's tensor, if `weight` is only its memory or its master's.
    parameter: Tensor | None = None
    # The precise copy that is rounded into `parameter` after a step.
    master: Tensor | None = None
    shard: shards.Shard | None = None


class Clipping(NamedTuple):
    max_norm: float | None = None
    # The batches of one group share a norm, and agree on `max_norm`.
    group: str = "default"
    # Below 100, each slot has a `norm_history`.
    percentile: int = 100

    @property
    def is_on(self) -> bool:
        return self.max_norm is not None or self.percentile < 100


@dataclass
class Batch:
    """Slots that share a device and their settings, with this step's gradient for each.

    A slot outlives the step, so it would keep a gradient of its own from being freed.
    """

    options: _C.StepOptions
    device: torch.device
    clipping: Clipping = field(default_factory=Clipping)
    # Replaces options.lr, and is read on the device.
    lr: Tensor | None = None
    slots: list[Slot] = field(default_factory=list)
    gradients: list[Any] = field(default_factory=list)
    has_shards: bool = False
    # Runs in the kernel's place, and is given this batch, the controls and the clip factors.
    own_step: Callable[["Batch", Any, Tensor | None], None] | None = None

    def add(self, op: str, slot: Slot, gradient: Tensor) -> None:
        if slot.shard is not None:
            shard, weight, gradient = shards.unwrap(op, slot.shard.parameter, gradient)
            slot, self.has_shards = replace(slot, weight=weight, shard=shard), True
        self.slots.append(slot)
        self.gradients.append(gradient if type(gradient) is Tensor else gradient_operand(gradient))

    def add_idle(self, op: str, parameter: Any) -> None:
        """An empty slot for a DTensor without a gradient, so that all ranks' collectives match."""
        shard, nothing, _ = shards.unwrap(op, parameter, None)
        moments = [nothing] * len(_C.active_moments(self.options))
        history = nothing.new_zeros(HISTORY_LENGTH) if self.clipping.percentile < 100 else None
        slot = Slot(nothing, read_moments=lambda _: moments, norm_history=history, shard=shard)
        self.slots.append(slot)
        self.gradients.append(nothing)
        self.has_shards = True
