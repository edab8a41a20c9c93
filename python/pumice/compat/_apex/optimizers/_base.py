"""What apex's optimizers share: float32 state, and one step count for a whole group."""

import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from pumice._engine import Batch, Slot, formats, rules
from pumice._engine.formats import State, StoredMoment
from pumice.optim.base import EngineOptimizer, Group
from pumice.optim.checkpoint import apex, common
from pumice.optim.checkpoint.apex import MASTER


class FusedOptimizer(EngineOptimizer):
    _MOMENTS: ClassVar[tuple[str, ...]]
    # The settings that apex keeps as attributes, outside the groups and the state dict.
    _ATTRIBUTES: ClassVar[tuple[str, ...]]
    # The class of pumice.optim that honours what apex ignores.
    _NATIVE: ClassVar[str]

    capturable = False
    master_weights = False
    set_grad_none: bool

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        self._check_group(defaults)
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        known = {name for group in self.param_groups for name in self._ignored(group)}
        super().add_param_group(param_group)
        for name in sorted(set(self._ignored(param_group)) - known):
            warnings.warn(
                f"{self._name}: a group's own {name} has no effect, as in apex; "
                f"pumice.optim.{self._NATIVE} honours it",
                stacklevel=2,
            )

    def _ignored(self, group: Group) -> list[str]:
        native = rules.row(self._NATIVE).defaults
        return [n for n in ("maximize", "amsgrad", "lr_decay") if n in native and group.get(n)]

    def _step_of(self, group_step: int, is_new: bool) -> int:
        return group_step

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._ATTRIBUTES}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        # apex's set_grad_none=False defers to torch, whose default is to set None as well.
        super().zero_grad(True if set_to_none is None else set_to_none)

    def state_dict(self) -> StateDict:
        with self.register_state_dict_post_hook(common.publish_groups, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        common.load_with(self, state_dict, self._read)

    def _check_group(self, group: Group) -> None:
        super()._check_group(group | {"lr": 0.0} if group["lr"] is None else group)

    def _update(self) -> None:
        # Nothing is recorded until the engine has accepted the step.
        states: dict[Tensor, State] = {}
        batches: list[Batch] = []
        steps, first = [], 0
        for group in self.param_groups:
            steps.append(self._gather(group, first, states, batches))
            first += len(group["params"])
        controls = self._run(batches)
        if not self.capturable and controls.skipped:
            return
        self._commit(states)
        for group, step in zip(self.param_groups, steps, strict=True):
            if isinstance(step, int):
                group["step"] = step
            elif isinstance(group.get("step"), Tensor):
                group["step"].copy_(step)
            else:
                group["step"] = step.reshape(1).int()

    def _gather(
        self, group: Group, first: int, states: dict[Tensor, State], batches: list[Batch]
    ) -> int | Tensor:
        """Adds the group's work, and returns its step count as it will be afterwards."""
        batch = self._first_batch(group)
        by_device, active = {batch.device: batch}, rules.active_moments(batch.options)
        moments = tuple(formats.stored_as(each, formats.FLOAT32) for each in active)
        reader, taken = formats.moment_reader(moments), group.get("step", 0)
        group_step: int | Tensor = taken if self.capturable else int(taken) + 1
        for position, parameter in enumerate(group["params"], first):
            if (gradient := self._plain_gradient(parameter)) is None:
                continue
            if (device := parameter.device) not in by_device:
                by_device[device] = self._new_batch(group, device)
            old = self.state.get(parameter, {})
            state = states[parameter] = self._completed(parameter, old, moments)
            slot = Slot(parameter, position, 1, state, reader)
            if self.capturable:
                # The engine advances each parameter's own copy, unless the step is skipped.
                slot.step = group_step = _counter(taken, device)
            else:
                is_first = group_step == 1 or parameter not in self.state
                is_new = is_first and any(each.name not in old for each in active)
                slot.step = self._step_of(int(group_step), is_new)
            if self.master_weights and MASTER in state:
                slot.weight = slot.master = state[MASTER]
                slot.parameter, gradient = parameter, gradient.float()
            by_device[device].add(self._name, slot, gradient)
        batches += by_device.values()
        return group_step

    def _completed(self, weight: Tensor, state: State, moments: tuple[StoredMoment, ...]) -> State:
        new: State = {}
        for each in moments:
            values = state.get(each.values_key)
            if not formats.is_buffer(values, torch.float32, weight.numel(), weight.device):
                new |= each.copied_from(self._name, state, weight)
        if self.master_weights and weight.element_size() == 2 and MASTER not in state:
            new[MASTER] = weight.detach().float()
        if new:
            self._check_not_capturing(weight)
        return state | new if new else state

    def _read(self, saved: StateDict) -> common.Converted:
        groups, states = apex.read(self._name, self, saved, self._MOMENTS, self.master_weights)
        for group in groups:
            self._check_group(group)
        return groups, states


def _counter(taken: int | Tensor, device: torch.device) -> Tensor:
    if isinstance(taken, Tensor):
        return taken.reshape(()).to(device, torch.int64, copy=True)
    return torch.full((), taken, dtype=torch.int64, device=device)


def refuse_amsgrad(optimizer: FusedOptimizer, amsgrad: bool) -> None:
    if amsgrad:
        raise RuntimeError(f"{optimizer._name}: amsgrad=True is not supported, as in apex")
