"""The settings of the native optimizers, and the state that they ask for."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from pumice import _C
from pumice._engine import Clipping, formats, rules, shards
from pumice._engine.formats import State, StoredMoment
from pumice._engine.rules import Moment
from pumice._engine.slots import HISTORY_LENGTH, WEIGHT_DTYPES
from pumice.optim.base import EngineOptimizer, Group

HISTORY = "grad_norm_history"
REMAINDER = "weight_remainder"
# The settings of docs/saving-memory.md, at the values that turn them off.
LEAN_DEFAULTS: Group = {"weight_bits": 16, "gradient_bits": None, "step_in_backward": False}


class StatefulOptimizer(EngineOptimizer):
    """The part of `NativeOptimizer` that its step and its checkpoints both build on."""

    # The name of its row in src/optim/rules/table.h.
    _RULE: ClassVar[str]
    # Settings that every group has and the constructor does not take. `defaults` lacks them, so
    # that `type(optimizer)(parameters, **optimizer.defaults)` works.
    _IMPLIED: ClassVar[Group] = {"clip_group": "default"} | LEAN_DEFAULTS
    _TAKES_SPARSE: ClassVar[bool] = False
    # Whether it steps the scaled weights of `pumice.fp8`, which have formats of their own.
    _TAKES_SCALED: ClassVar[bool] = False

    def _options(self, group: Group, lr: Any) -> _C.StepOptions:
        return rules.step_options(self._name, self._RULE, group, lr=lr)

    def _format(self, group: Group, options: _C.StepOptions, moment: Moment) -> str:
        """The one for parameters that are large enough."""
        return formats.format_for(self._name, options, moment, group["state_bits"])

    def _new_moment(self, group: Group, moment: StoredMoment, weight: Tensor) -> State:
        return moment.zeros(weight.shape, weight.device)

    def _carried_over(self, group: Group, state: State, weight: Tensor) -> State:
        """Rewrites the moments that the group's changed settings replace by others."""
        return state

    def _from_torch(self, group: Group, state: State) -> State:
        """Rewrites checked float state from torch's terms into this rule's."""
        return state

    def _to_torch(self, group: Group, state: State) -> State:
        return state

    def _check_group(self, group: Group) -> None:
        super()._check_group(self._IMPLIED | group)

    def _clipping(self, group: Group) -> Clipping:
        """Also checks the other settings that are not the rule's."""

        def require(name: str, holds: bool, expected: str) -> None:
            if not holds:
                raise ValueError(
                    f"{self._name}: expected {name} to be {expected}, got {group[name]!r}"
                )

        bits = _C.state_bits_choices()
        limit, percentile = group["max_grad_norm"], group["percentile_clipping"]
        is_limit = limit is None or (isinstance(limit, numbers.Real) and float(limit) > 0)
        is_percentile = isinstance(percentile, int) and 0 <= percentile <= 100
        require("state_bits", group["state_bits"] in bits, " or ".join(map(str, bits)))
        require("weight_bits", group["weight_bits"] in (16, 24), "16 or 24")
        require("gradient_bits", group["gradient_bits"] in (8, None), "8 or None")
        require("step_in_backward", group["step_in_backward"] in (True, False), "True or False")
        for name, off in LEAN_DEFAULTS.items() if self._TAKES_SCALED else ():
            require(name, group[name] == off, f"{off} (it is a setting of pumice.optim)")
        require("max_grad_norm", is_limit, "a positive number or None")
        require("clip_group", isinstance(group["clip_group"], str), "a name")
        require("percentile_clipping", is_percentile, "an integer from 0 to 100")
        require("differentiable", not group.get("differentiable"), "False (True is not supported)")
        return Clipping(limit, group["clip_group"], percentile)

    def _check_groups(self, groups: Sequence[Group]) -> None:
        """What they must agree on."""
        limits: dict[str, float] = {}
        for limit, name, _ in map(self._clipping, groups):
            if limit is not None and limits.setdefault(name, limit) != limit:
                raise ValueError(
                    f"{self._name}: clip group {name!r} has max_grad_norm {limits[name]} and "
                    f"{limit}; give each threshold its own clip_group"
                )
        if limits and any(group["step_in_backward"] for group in groups):
            raise ValueError(
                f"{self._name}: max_grad_norm needs every gradient before any weight steps, which "
                "step_in_backward rules out; use gradient_bits=8 in its place, or clip each tensor "
                "with percentile_clipping"
            )

    def _stored(
        self, group: Group, moments: Sequence[Moment], parameter: Tensor
    ) -> tuple[StoredMoment, ...]:
        chosen = functools.partial(self._format, group, self._options(group, 0.0))
        return tuple(formats.stored_for(each, chosen(each), parameter) for each in moments)

    def _present(
        self, group: Group, parameter: Tensor, state: State, more: Sequence[Moment] = ()
    ) -> tuple[StoredMoment, ...]:
        """The same for `more`, and for the moments that `state` has even if no step takes them."""
        moments = [m for m in rules.possible_moments(self._RULE) if formats.find(m, state)]
        return self._stored(group, list(dict.fromkeys([*moments, *more])), parameter)

    def _completed(
        self, group: Group, moments: Sequence[StoredMoment], parameter: Tensor, old: State
    ) -> State:
        """`old` if a step can take it as it is, and else a new dict.

        Users assign to the state, and ZeroRedundancyOptimizer puts torch's checkpoints into it.
        """
        op, device, weight = self._name, parameter.device, shards.local(parameter)
        if parameter.dtype not in WEIGHT_DTYPES:
            raise ValueError(
                f"{op}: expected a parameter and its gradient to be float32, bfloat16 or float16, "
                f"got {parameter.dtype}"
            )
        if type(weight).__name__ == "ScaledTensor" and not self._TAKES_SCALED:
            raise ValueError(
                f"{op}: expected an ordinary parameter, got a scaled FP8 weight; step it with "
                "pumice.fp8.AdamW"
            )
        state = dict(self._carried_over(group, self._from_torch(group, old), weight))
        found = [formats.find(each.moment, state) for each in moments]
        # A momentum that is switched on later starts as in a first step.
        is_new = not any(found) if moments else not state
        step: Any = 0 if is_new else state.get("step", int(not rules.row(self._RULE).needs_step))
        if not formats.is_buffer(step, torch.int64, 1, device) or step.ndim:
            count = step_count(op, step)
            state["step"] = torch.full((), count, dtype=torch.int64, device=device)
        state = formats.converted(op, moments, state, weight)
        for each in (each for each in moments if not formats.find(each.moment, state)):
            state = formats.without(state, each.moment) | self._new_moment(group, each, weight)
        if group["percentile_clipping"] < 100:
            if HISTORY not in state:
                state[HISTORY] = torch.zeros(HISTORY_LENGTH, dtype=torch.float32, device=device)
            state[HISTORY] = state[HISTORY].to(device, torch.float32)
        if group["weight_bits"] == 16 or parameter.dtype is torch.float32:
            state.pop(REMAINDER, None)
        elif not formats.is_buffer(
            given := state.get(REMAINDER), torch.int8, weight.numel(), device
        ):
            state[REMAINDER] = formats.zeros(weight.shape, torch.int8, device)
            if given is not None:
                state[REMAINDER].copy_(shards.local(given))
        if state.keys() == old.keys() and all(state[key] is old[key] for key in old):
            return old
        self._check_not_capturing(parameter)
        return state

    def _settle_states(self) -> None:
        """Converts now, and not at the next step, what a checkpoint could not hold."""
        for group in self.param_groups:
            try:
                chosen = functools.partial(self._format, group, self._options(group, 0.0))
                moments = rules.possible_moments(self._RULE)
                wanted = [formats.stored_as(each, chosen(each)) for each in moments]
            except ValueError:
                # A bad setting is for the next step to refuse. It must not cost a save.
                continue
            for parameter in group["params"]:
                state = self.state.get(parameter, {})
                coded = [each for each in wanted if each.scales_key in state]
                if not all(m.is_coded and formats.find(m.moment, state) is m for m in coded):
                    self._convert(group, parameter, state)

    def _convert(self, group: Group, parameter: Tensor, state: State) -> None:
        active = rules.active_moments(self._options(group, 0.0))
        with torch.inference_mode(False), torch.no_grad():
            stored = self._present(group, parameter, state, active)
            self._commit({parameter: self._completed(group, stored, parameter, state)})


def step_count(where: str, value: Any) -> int:
    step = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not isinstance(step, int | float) or not 0 <= step < 2**62 or step != int(step):
        raise ValueError(f"{where}: expected step to be a count, got {value!r}")
    return int(step)
