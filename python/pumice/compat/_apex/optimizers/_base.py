"""What apex's optimizers share: float32 state, and one step count for a whole group."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT, StateDict

from pumice import _C
from pumice.optim import _checkpoint, _engine
from pumice.optim._base import Group, State
from pumice.optim._moments import zeros

MASTER = "master_weight"


class FusedOptimizer(torch.optim.Optimizer):
    _MOMENTS: ClassVar[tuple[str, ...]]
    # The settings that apex keeps as attributes, outside the groups and the state dict.
    _ATTRIBUTES: ClassVar[tuple[str, ...]]

    capturable = False
    master_weights = False
    set_grad_none: bool

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        self._check_group(defaults)
        super().__init__(params, defaults)

    def _rule_options(self, group: Group) -> dict[str, Any]:
        """The group's fields of `_C.StepOptions`, other than lr and weight_decay."""
        raise NotImplementedError

    def _active_moments(self, group: Group) -> tuple[str, ...]:
        return self._MOMENTS

    def _max_grad_norm(self) -> float | None:
        return None

    def _step_of(self, group_step: int, is_new: bool) -> int:
        return group_step

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._ATTRIBUTES}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        # apex's set_grad_none=False defers to torch, whose default is to set None as well.
        super().zero_grad(True if set_to_none is None else set_to_none)

    @_disable_dynamo
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        return self._step(closure)

    def state_dict(self) -> StateDict:
        with self.register_state_dict_post_hook(_checkpoint.publish_groups, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict) -> None:
        _checkpoint.load_with(self, state_dict, self._read)

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _options(self, group: Group, lr: float | Tensor) -> _C.StepOptions:
        with _engine.errors_named(self._name):
            return _engine.step_options(
                lr=lr, weight_decay=group["weight_decay"], **self._rule_options(group)
            )

    def _check_group(self, group: Group) -> None:
        lr = 0.0 if group["lr"] is None else _engine.lr_of(group)
        _C.check_step_options(self._name, self._options(group, lr))

    def _step(self, closure: Callable[[], float] | None) -> float | None:
        loss = _engine.loss_from(closure)
        with torch.no_grad(), _engine.scaler_released_on_error(self):
            # Nothing is recorded until the engine has accepted the step.
            states: dict[Tensor, State] = {}
            batches: list[_engine.Batch] = []
            steps = []
            first_identity = 0
            for group in self.param_groups:
                steps.append(self._gather(group, first_identity, states, batches))
                first_identity += len(group["params"])
            scaling = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
            report = _engine.run_step(self._name, batches, *scaling)
            if not self.capturable and report.skipped is not None and report.skipped:
                return loss

            self.state.update(states)
            for parameter, state in states.items():
                if self.master_weights and MASTER in state:
                    parameter.copy_(state[MASTER])
            for group, step in zip(self.param_groups, steps, strict=True):
                if isinstance(step, int):
                    group["step"] = step
                elif isinstance(group.get("step"), Tensor):
                    group["step"].copy_(step)
                else:
                    group["step"] = step.reshape(1).int()
        return loss

    def _gather(
        self,
        group: Group,
        first_identity: int,
        states: dict[Tensor, State],
        batches: list[_engine.Batch],
    ) -> int | Tensor:
        """Adds the group's work, and returns its step count as it will be afterwards."""
        moments = self._active_moments(group)
        taken = group.get("step", 0)
        group_step: int | Tensor = taken if self.capturable else int(taken) + 1
        own: dict[torch.device, _engine.Batch] = {}
        for identity, parameter in enumerate(group["params"], first_identity):
            gradient = _engine.plain_gradient(self._name, parameter)
            if gradient is None:
                continue
            device = parameter.device
            if device not in own:
                lr, lr_on_device = _engine.split_lr(_engine.lr_of(group), device)
                own[device] = _engine.Batch(
                    self._options(group, lr), device, [], lr_on_device, self._max_grad_norm()
                )
            old = self.state.get(parameter, {})
            state = states[parameter] = self._completed(parameter, old, moments)
            step: int | Tensor
            if self.capturable:
                # The engine advances each parameter's own copy, unless the step is skipped.
                step = group_step = _counter(taken, device)
            else:
                step = self._step_of(int(group_step), is_new=not all(m in old for m in moments))
            if self.master_weights and MASTER in state:
                parameter, gradient = state[MASTER], gradient.float()
            stored = [state[name] for name in moments]
            own[device].entries.append((parameter, gradient, identity, step, stored, None))
        batches += own.values()
        return group_step

    def _completed(self, parameter: Tensor, state: State, moments: tuple[str, ...]) -> State:
        missing = {
            name: zeros(parameter.shape, torch.float32, parameter.device)
            for name in moments
            if name not in state
        }
        if self.master_weights and parameter.element_size() == 2 and MASTER not in state:
            missing[MASTER] = parameter.detach().float()
        if missing and parameter.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"{self._name}: take one step before capturing a CUDA graph")
        return state | missing if missing else state

    def _read(self, saved: StateDict) -> _checkpoint.Converted:
        _checkpoint.check_outline(self._name, self, saved)
        groups = []
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            merged = {key: group[key] for key in self.defaults} | saved_group
            merged.pop(_checkpoint.VERSION_KEY, None)
            self._check_group(merged)
            if "step" in merged:
                merged["step"] = _checkpoint.step_count(self._name, merged["step"])
            groups.append(merged)

        states = {}
        for index, parameter, key, state in _checkpoint.saved_states(self, saved):
            where = f"{self._name}: parameter {key} of the checkpoint"
            names = [*self._MOMENTS, *([MASTER] if MASTER in state else [])]
            if unknown := sorted(state.keys() - set(names)):
                raise ValueError(f"{where} has {unknown}, which belong to another optimizer")
            for name in names:
                _checkpoint.check_tensor(where, name, state.get(name), parameter.shape)
            # Some frameworks fill the state with zeros before the first step.
            uncounted = len(self._MOMENTS) > 1 and "step" not in groups[index]
            if uncounted and any(state[name].any() for name in self._MOMENTS):
                raise ValueError(f"{where} has state, but its group has no step")
            states[parameter] = {
                name: zeros(parameter.shape, torch.float32, parameter.device).copy_(state[name])
                for name in names
                if name != MASTER or self.master_weights
            }
        return groups, states


def _counter(taken: int | Tensor, device: torch.device) -> Tensor:
    if isinstance(taken, Tensor):
        return taken.reshape(()).to(device, torch.int64, copy=True)
    return torch.full((), taken, dtype=torch.int64, device=device)


def refuse_amsgrad(optimizer: FusedOptimizer, amsgrad: bool) -> None:
    if amsgrad:
        raise RuntimeError(f"{optimizer._name}: amsgrad=True is not supported, as in apex")
