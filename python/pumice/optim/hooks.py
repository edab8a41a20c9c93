"""The hooks that pack each gradient, or step its weight, as the backward pass makes it."""

import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from pumice import _memory, _torch
from pumice._engine import Controls, clipping, shards
from pumice._engine.packed import packed
from pumice._engine.slots import WEIGHT_DTYPES
from pumice.optim import wrappers
from pumice.optim.base import Group
from pumice.optim.checkpoint.sharded import spread
from pumice.optim.spent import SECOND_GRADIENT, SpentGradient, refuse

# As for the state: a smaller tensor would save little, and cost a kernel's launch.
_SMALLEST_PACKED = 4096
# Freed activations leave gaps in the heap, which would add a fifth to a lean step's peak. They are
# given back each time that the gradients of this many weights have come.
_WEIGHTS_BETWEEN_TRIMS = 1 << 23


class Client(Protocol):
    """What the hooks need of their optimizer."""

    param_groups: list[Group]
    defaults: Group
    state: Any

    @property
    def _name(self) -> str: ...
    def _parameters(self) -> list[Tensor]: ...
    def _check_hooks_can_work(self) -> None: ...
    def _begin_steps_in_backward(self) -> None: ...
    def _step_one(self, group: Group, position: int, parameter: Tensor) -> tuple[Controls, Any]: ...


def wants_hooks(group: Group) -> bool:
    return bool(group["step_in_backward"] or group["gradient_bits"])


@dataclass(eq=False)
class _Hook:
    """It holds neither its parameter nor its optimizer, so it keeps neither alive."""

    owner: "BackwardHooks"
    group: int = 0
    index: int = 0
    handle: RemovableHandle | None = None

    def __call__(self, parameter: Tensor) -> None:
        self.owner.on_gradient(self, parameter)

    def remove(self) -> None:
        if self.handle:
            self.handle.remove()


class _WatchedGroup(Group):
    """Moves the hooks when it is given other parameters, before their first backward pass."""

    def __init__(self, group: Group, hooks: "BackwardHooks") -> None:
        super().__init__(group)
        self._hooks = hooks

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        if name == "params":
            self._hooks.attach()

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


class BackwardHooks:
    def __init__(self, optimizer: Client) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._hooks: weakref.WeakSet[_Hook] = weakref.WeakSet()
        # By id, the parameters that DDP reduces, and whether their gradients are its buckets.
        self._reduced: dict[int, bool] | None = None
        self._has_no_scaler = False
        self._packing_pass = -1
        self._weights_since_trim, self._has_trimmed = 0, False
        self._step_counts: dict[int, int] | None = None
        # What has stepped since `step()`, and under which settings.
        self._stepped: dict[int, Controls] = {}
        self._settings: list[Group] = []
        weakref.finalize(optimizer, _remove, self._hooks)

    def attach(self, first: int = 0, takes_over: bool = False) -> None:
        """Hooks the groups from `first` on. A parameter obeys only its newest optimizer."""
        self._step_counts, optimizer = None, self._optimizer()
        for number, group in enumerate(optimizer.param_groups[first:] if optimizer else (), first):
            if takes_over or wants_hooks(group):
                for index, parameter in enumerate(group["params"]):
                    if hook := self._own_hook(group, parameter, takes_over):
                        hook.group, hook.index = number, index

    def watch(self, groups: list[Group]) -> None:
        """For groups just loaded. Accelerate reloads an optimizer, then swaps in FSDP2's shards."""
        groups[:] = [_WatchedGroup(each, self) if wants_hooks(each) else each for each in groups]

    def _own_hook(self, group: Group, parameter: Tensor, takes_over: bool) -> _Hook | None:
        if is_lazy(parameter):
            return None
        for hook in (each for each in _torch.gradient_hooks(parameter) if isinstance(each, _Hook)):
            if hook.owner is not self and not takes_over:
                return None
            if hook.owner is self and (_is_last(hook, parameter) or not group["step_in_backward"]):
                return hook
            hook.remove()
        if not (wants_hooks(group) and parameter.is_leaf and parameter.dtype in WEIGHT_DTYPES):
            return None
        # A frozen parameter may be thawed later, but torch refuses it a hook.
        hook, was_trained = _Hook(self), parameter.requires_grad
        hook.handle = parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
        parameter.requires_grad_(was_trained)
        self._hooks.add(hook)
        self._reduced = None
        return hook

    @_torch.outside_compiler
    @torch.no_grad()
    def on_gradient(self, hook: _Hook, parameter: Tensor) -> None:
        optimizer = self._optimizer()
        if optimizer is None or parameter.grad is None or hook.group >= len(optimizer.param_groups):
            return
        group = optimizer.param_groups[hook.group]
        listed = group["params"][hook.index : hook.index + 1]
        if not (listed and listed[0] is parameter and wants_hooks(group)):
            return
        if self._reduced is None:
            optimizer._check_hooks_can_work()
            self._reduced = wrappers.reduced_by_ddp()
        position = hook.index + sum(len(g["params"]) for g in optimizer.param_groups[: hook.group])
        if id(parameter) in self._reduced:
            # The gradient is not final before the pass ends, so `step()` applies it.
            if group["gradient_bits"] and not self._reduced[id(parameter)]:
                self._pack(parameter, position)
                self._pack_late_after_this_pass()
        elif not group["step_in_backward"]:
            self._pack(parameter, position)
        elif _is_last(hook, parameter):
            # Else a later hook may yet change the gradient: `step()` applies it, and hooks anew.
            self._step(optimizer, group, position, parameter)
        self._weights_since_trim += parameter.numel() if parameter.is_cpu else 0
        if self._weights_since_trim >= _WEIGHTS_BETWEEN_TRIMS:
            self._weights_since_trim, self._has_trimmed = 0, True
            _memory.trim_heap()

    def _pack(self, parameter: Tensor, position: int, is_copy: bool = False) -> None:
        gradient: Any = parameter.grad
        is_large, part = parameter.numel() >= _SMALLEST_PACKED, shards.local(gradient)
        if not shards.is_distributed(parameter):
            if is_large:
                parameter.grad = packed(gradient, partial(self._noise_key, position, 0), is_copy)
        elif is_large and gradient.placements == parameter.placements and part.numel():
            key = partial(self._noise_key, position, shards.shard_of("", parameter).number)
            shards.replace_local(gradient, packed(part, key))
        else:
            # Under FSDP2 it is a view, which would keep its whole layer's unpacked gradients.
            shards.replace_local(gradient, part.clone())

    def _noise_key(self, position: int, shard: int) -> int:
        """From the state's step count, so that a resumed run rounds alike."""
        if self._step_counts is None and (optimizer := self._optimizer()):
            states = enumerate(optimizer.state.get(each, {}) for each in optimizer._parameters())
            steps = {at: torch.as_tensor(s["step"]).reshape(1) for at, s in states if "step" in s}
            counts = clipping.joined(list(steps.values())).tolist() if steps else []
            self._step_counts = dict(zip(steps, counts, strict=True))
        return hash((position, shard, (self._step_counts or {}).get(position, 0)))

    def _pack_late_after_this_pass(self) -> None:
        if self._packing_pass != (current := _torch.current_backward_pass()):
            self._packing_pass = current
            # Queued twice, to come after DDP's own callback.
            _torch.after_backward(partial(_torch.after_backward, self._pack_late))

    @torch.no_grad()
    def _pack_late(self) -> None:
        """DDP gives ordinary gradients to weights that only other ranks used. Those packed them."""
        if not self._reduced or (optimizer := self._optimizer()) is None:
            return
        owned = ((group, each) for group in optimizer.param_groups for each in group["params"])
        for position, (group, parameter) in enumerate(owned):
            is_plain = type(parameter.grad) is Tensor and self._reduced.get(id(parameter)) is False
            if is_plain and group["gradient_bits"]:
                self._pack(parameter, position, is_copy=True)

    def _step(self, optimizer: Client, group: Group, position: int, parameter: Tensor) -> None:
        if id(parameter) in self._stepped:
            parameter.grad = None
            raise RuntimeError(SECOND_GRADIENT)
        if not self._stepped:
            wrappers.check_loop_needs_no_gradients(optimizer._name, optimizer.param_groups)
            if not self._has_no_scaler:
                wrappers.check_loss_is_not_scaled(optimizer._name)
                self._has_no_scaler = True
            optimizer._begin_steps_in_backward()
            self._settings = _settings(optimizer)
        dtype = getattr(parameter.grad, "dtype", parameter.dtype)
        self._stepped[id(parameter)], gradient = optimizer._step_one(group, position, parameter)
        norm = clipping.sum_squares(optimizer._name, [gradient])[0].sqrt()
        spent: Tensor = SpentGradient.of(shards.local(parameter), dtype, norm)
        if shards.is_distributed(parameter):
            spent = spread(parameter, spent, parameter.shape)
        parameter.grad = spent

    def finish(self, optimizer: Client) -> list[Controls]:
        """Begins `step()`, and returns the controls of the weights that have stepped already."""
        self._pack_late()
        self.attach()
        if self._has_trimmed:
            # Or the next forward pass would come on top of the pages of the largest gradients.
            _memory.release()
            self._has_trimmed = False
        stepped, self._stepped = self._stepped, {}
        if not stepped:
            return []
        left: list[Any] = []
        for parameter in (each for each in optimizer._parameters() if id(each) in stepped):
            left.append(parameter.grad)
            parameter.grad = None
        if any(each is None for each in left):
            refuse("discarding a gradient before step()")
        if not all(isinstance(shards.local(each), SpentGradient) for each in left):
            raise RuntimeError(SECOND_GRADIENT)
        for old, new in zip(self._settings, _settings(optimizer), strict=False):
            if changed := [name for name in old if old[name] != new.get(name)]:
                raise RuntimeError(
                    f"{optimizer._name}: {changed} changed after the backward pass, in which "
                    "step_in_backward had already used them; change them before it, or after step()"
                )
        return list(stepped.values())


def _is_last(hook: _Hook, parameter: Tensor) -> bool:
    return _torch.gradient_hooks(parameter)[-1] is hook


def _remove(hooks: "weakref.WeakSet[_Hook]") -> None:
    for hook in list(hooks):
        hook.remove()


def _settings(optimizer: Client) -> list[Group]:
    def plain(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.tolist() if value.is_cpu else (id(value), value._version)
        return [plain(each) for each in value] if isinstance(value, list | tuple) else value

    groups = (group for group in optimizer.param_groups if group["step_in_backward"])
    return [{name: plain(group.get(name)) for name in optimizer.defaults} for group in groups]
