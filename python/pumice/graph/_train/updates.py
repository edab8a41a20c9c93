"""The end of a step: unscale, average, clip, decay and update, all in the optimizer engine.

A dump shows how the norms are made, so the parts of the engine's `measure` are operations here.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pumice import _engine
from pumice._engine import Batch, Clipping, Controls, Slot, clipping, formats, rules
from pumice._engine.formats import StoredMoment
from pumice._engine.rules import Moment
from pumice.graph._train.optimizers import ClipGroup, Optimizer, matching
from pumice.graph._train.plan import ACCUMULATED, Op, Program, Signature, Together, single
from pumice.graph._train.processes import Processes
from pumice.optim.checkpoint import format_1

SKIPPED = "Skipped___"
_DIVISOR = "GradientScale___"
_NAME = "TrainingSession"

State = dict[str, Tensor]


def norm_name(group: int) -> str:
    return f"GradientNorm___{group}"


def signature_of(name: str) -> Signature:
    """Of the scalars that an update computes on its way."""
    if name.startswith(("Square___", "GroupSquare___")):
        return torch.float64, ()
    if name.startswith((_DIVISOR, SKIPPED, "ClipFactor___")):
        return torch.float32, ()
    return None, None


class Updater:
    """Holds the optimizer's settings, and the state of the weights that this process updates."""

    def __init__(self, trainable: Mapping[str, Tensor], optimizer: Optimizer) -> None:
        self._trainable = trainable
        # They key the rounding noise, which must not depend on how the model is divided.
        self._noise_keys = {name: index for index, name in enumerate(trainable)}
        self.states: dict[str, State] = {}
        self.optimizer = optimizer
        self.settings = self.resolved(optimizer)
        self._kernel = Together(self._update)

    def resolved(self, optimizer: Optimizer) -> dict[str, Optimizer]:
        """Each weight's own settings. Of two patterns that match, the later wins."""
        settings = dict.fromkeys(self._trainable, optimizer._changed({"per_weight": {}}))
        for pattern, overrides in optimizer.per_weight.items():
            changed: dict[int, tuple[Optimizer, Optimizer]] = {}
            for name in matching(pattern, self._trainable, "per_weight"):
                old = settings[name]
                if id(old) not in changed:
                    changed[id(old)] = (old, old._changed(overrides))
                settings[name] = changed[id(old)][1]
        return settings

    def configure(self, optimizer: Optimizer) -> None:
        settings = self.resolved(optimizer)
        if any(settings[name].state_bits != old.state_bits for name, old in self.settings.items()):
            raise ValueError("state_bits cannot change during a session")
        self.optimizer, self.settings = optimizer, settings

    def fresh_state(self, name: str, settings: Optimizer, device: torch.device) -> State:
        state = {"step": torch.zeros((), dtype=torch.int64, device=device)}
        for each in self._stored(name, settings, settings._moments()):
            state |= each.zeros(self._trainable[name].shape, device)
        return state

    def upgraded(self, name: str, settings: Optimizer, state: State) -> State:
        """From a file of version 1, on the host."""
        moments = rules.possible_moments(settings._RULE)
        outline = torch.empty((), device="cpu").expand(self._trainable[name].shape)
        floats = format_1.decoded(_NAME, moments, format_1.renamed(moments, state), outline)
        return formats.converted(_NAME, self._stored(name, settings, moments), floats, outline)

    def op(self, name: str, controls: Sequence[str]) -> Op:
        """`controls` are the gradient's divisor, then any skip flag, then any clip factor."""

        def attributes() -> dict[str, Any]:
            return {k: v for k, v in vars(self.settings[name]).items() if k != "per_weight"}

        inputs = (name, ACCUMULATED + name, *controls)
        kind = f"{type(self.optimizer).__name__}Update"
        return Op(kind, name, inputs, (f"Updated___{name}",), self._kernel, attributes)

    def measured(self, name: str, gradient: Tensor, divisor: float) -> Tensor:
        weight, state = self._trainable[name], self.states.get(name, {})
        return self.settings[name]._measured(gradient, weight, state, divisor)

    def _stored(
        self, name: str, settings: Optimizer, moments: Sequence[Moment]
    ) -> tuple[StoredMoment, ...]:
        options, weight = settings._options(), self._trainable[name]
        chosen = functools.partial(
            formats.format_for, _NAME, options, state_bits=settings.state_bits
        )
        return tuple(formats.stored_for(each, chosen(each), weight) for each in moments)

    def _slot(self, name: str, weight: Tensor, moments: Sequence[Moment]) -> Slot:
        settings, state = self.settings[name], self.states.get(name, {})
        stored = self._stored(name, settings, moments)
        if not state or any(each.values_key not in state for each in stored):
            # A momentum that is switched on later starts as in a first step.
            state = self.states[name] = self.fresh_state(name, settings, weight.device)
        reader = formats.moment_reader(stored)
        return Slot(weight, self._noise_keys[name], state["step"], state, reader)

    def _update(self, ops: Sequence[Op], inputs: list[list[Any]]) -> list[Tensor]:
        # All the operations have the same divisor and skip flag.
        controls = Controls(*inputs[0][2:4])
        batches: dict[tuple[int, str], tuple[Batch, tuple[Moment, ...]]] = {}
        for op, (weight, gradient, *more) in zip(ops, inputs, strict=True):
            if gradient is None:
                continue
            settings, clip_group = self.settings[op.name], "".join(op.inputs[4:])
            if (key := (id(settings), clip_group)) not in batches:
                clipped, factor = settings._clipped(more[-1]) if clip_group else (settings, None)
                # The plan has made the factor, so the limit only says that there is one.
                limit = Clipping(None if factor is None else math.inf, clip_group)
                batch = Batch(clipped._options(), weight.device, limit)
                batches[key] = batch, settings._moments()
                if factor is not None:
                    controls.clip_factors[clip_group] = factor
            batch, moments = batches[key]
            batch.add(_NAME, self._slot(op.name, weight, moments), gradient)
        _engine.apply(_NAME, [batch for batch, _ in batches.values()], controls)
        return [each[0] for each in inputs]


def clip_groups(
    clip: float | Sequence[ClipGroup] | None, trainable: Mapping[str, Tensor]
) -> list[ClipGroup]:
    """Groups that list their weights by name."""
    if clip is None:
        return []
    if not isinstance(clip, Sequence):
        clip = [clip if isinstance(clip, ClipGroup) else ClipGroup(list(trainable), clip)]
    groups = []
    taken: dict[str, int] = {}
    for index, group in enumerate(clip):
        purpose = f"clip group {index}"
        if not isinstance(group, ClipGroup):
            raise ValueError(f"{purpose}: expected a ClipGroup, got {group!r}")
        names = [name for each in group.weights for name in matching(each, trainable, purpose)]
        for name in names:
            if taken.setdefault(name, index) != index:
                raise ValueError(f"the weight {name!r} is in clip groups {taken[name]} and {index}")
        groups.append(dataclasses.replace(group, weights=list(dict.fromkeys(names))))
    return groups


def update_program(
    updater: Updater,
    holders: Mapping[str, Sequence[int]],
    groups: Sequence[ClipGroup],
    *,
    guarded: bool,
    divisor: Callable[[], float],
    device: torch.device,
    processes: Processes | None,
) -> Program:
    """This process's part. `holders` gives the stages that use each weight that the loss reaches.

    If `guarded`, a gradient that is not finite makes the whole step do nothing.
    """
    own = [name for name in holders if processes is None or processes.rank in holders[name]]
    ops = [
        Op(
            "GradientScale",
            _DIVISOR,
            (),
            (_DIVISOR,),
            lambda: (torch.full((), divisor(), dtype=torch.float32, device=device),),
            lambda: {"divisor": divisor()},
        )
    ]
    counted = own
    if processes is not None:
        for name in (name for name in holders if len(holders[name]) > 1):
            # Every process takes part in making a group, also of which it is no member.
            add = processes.gradient_sum(holders[name])
            if name in own:
                total = ACCUMULATED + name
                ops.append(single("AllReduce", (name, total), total, add, stages=holders[name]))
        counted = [name for name in own if holders[name][0] == processes.rank]

    controls = {name: [_DIVISOR] for name in own}
    if guarded:
        ops += _norm_ops(counted, groups, updater, divisor, device, processes)
        factors = {n: [f"ClipFactor___{i}"] for i, g in enumerate(groups) for n in g.weights}
        controls = {name: [_DIVISOR, SKIPPED, *factors.get(name, [])] for name in own}
    ops += [updater.op(name, controls[name]) for name in own]
    return Program(ops, [SKIPPED, *map(norm_name, range(len(groups)))], phase="update")


def _norm_ops(
    counted: Sequence[str],
    groups: Sequence[ClipGroup],
    updater: Updater,
    divisor: Callable[[], float],
    device: torch.device,
    processes: Processes | None,
) -> list[Op]:
    def add(*squares: Tensor | None) -> Tensor:
        return clipping.total([each for each in squares if each is not None], device).clone()

    group_of = {name: index for index, group in enumerate(groups) for name in group.weights}

    def sum_squares(_: Sequence[Op], inputs: list[list[Any]]) -> list[Tensor | None]:
        present = [
            updater.measured(name, gradient, divisor()) if name in group_of else gradient
            for name, (gradient,) in zip(counted, inputs, strict=True)
            if gradient is not None
        ]
        sums = iter(clipping.sum_squares(_NAME, present).unbind() if present else ())
        return [None if gradient is None else next(sums) for (gradient,) in inputs]

    kernel = Together(sum_squares)
    ops = []
    # The weights outside every group form one more, which only has to be finite.
    members: list[list[str]] = [[] for _ in range(len(groups) + 1)]
    for name in counted:
        kind, square = "ReduceSumSquare" if name in group_of else "CheckFinite", f"Square___{name}"
        ops.append(Op(kind, square, (ACCUMULATED + name,), (square,), kernel))
        members[group_of.get(name, -1)].append(square)
    totals = [f"GroupSquare___{index}" for index in range(len(members))]
    ops += [single("Sum", each, total, add) for each, total in zip(members, totals, strict=True)]
    if processes is not None:
        summed = Together(lambda _, inputs: processes.sums([each[0] for each in inputs]))
        ops += [Op("AllReduce", total, (total,), (total,), summed) for total in totals]
    ops.append(
        single(
            "AnyNonFinite", totals, SKIPPED, lambda *all_: clipping.overflowed(add(*all_)).float()
        )
    )
    for index, group in enumerate(groups):
        outputs = (norm_name(index), f"ClipFactor___{index}")
        run = functools.partial(_norm_and_factor, group.max_norm)
        inputs = (totals[index], _DIVISOR)
        ops.append(Op("ClipFactor", outputs[1], inputs, outputs, run, {"max_norm": group.max_norm}))
    return ops


def _norm_and_factor(max_norm: float, square: Tensor, divisor: Tensor) -> tuple[Tensor, Tensor]:
    norm = square.sqrt() / divisor
    return norm.float(), clipping.clip_factor(norm, max_norm, epsilon=0).float()
