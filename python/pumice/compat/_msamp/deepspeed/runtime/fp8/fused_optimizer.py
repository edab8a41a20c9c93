import copy
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from pumice import _C, _engine
from pumice.compat._msamp.deepspeed.runtime.fp8 import _full_values
from pumice.compat._msamp.deepspeed.runtime.fp8._masters import Masters
from pumice.compat._msamp.optim import LBAdamW
from pumice.fp8 import LossScale

_FORMAT_VERSION = 1
# A float32 loss may never overflow, and would lose a step whenever its scale outgrew float32.
_LARGEST_SCALE = 2.0**64
# What a checkpoint holds, in DeepSpeed's terms: of the `LossScale`, and of the optimizer itself.
_SCALE_KEYS = (
    "cur_scale", "dynamic_loss_scale", "scale_factor", "scale_window", "min_loss_scale",
    "last_overflow_iter",
)  # fmt: skip
_OWN_KEYS = ("cur_iter", "delayed_shift", "consecutive_hysteresis", "cur_hysteresis", "clip_grad")


def _of(part: str, name: str) -> Any:
    return property(
        lambda self: getattr(getattr(self, part), name),
        lambda self, value: setattr(getattr(self, part), name, value),
    )


def _loss_scale(value: Any, dynamic: Any, factor: Any, window: Any, minimum: Any) -> LossScale:
    """DeepSpeed also allows a minimum of zero or above the value, and a window that is a float."""
    minimum = max(min(minimum, value), torch.finfo(torch.float32).tiny)
    window = int(min(window, 2**62))
    return LossScale(value, dynamic=dynamic, factor=factor, window=window, minimum=minimum)


class FP8Optimizer(Optimizer):
    """Keeps E4M3 weights in the model and float16 masters here; scales the loss and clips."""

    # Optimizer's constructor is not called: these are the inner optimizer's.
    param_groups = _of("optimizer", "param_groups")
    state = _of("optimizer", "state")
    defaults = _of("optimizer", "defaults")
    _optimizer_step_pre_hooks = _of("optimizer", "_optimizer_step_pre_hooks")
    _optimizer_step_post_hooks = _of("optimizer", "_optimizer_step_post_hooks")
    dynamic_loss_scale = _of("_scale", "dynamic")
    scale_factor = _of("_scale", "factor")
    scale_window = _of("_scale", "window")
    min_loss_scale = _of("_scale", "minimum")

    def __init__(
        self,
        init_optimizer: LBAdamW,
        deepspeed: Any = None,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        initial_dynamic_scale: float = 2**32,
        dynamic_loss_args: dict[str, Any] | None = None,
        verbose: bool = True,
        mpu: Any = None,
        clip_grad: float = 0.0,
        fused_adam_legacy: bool = False,
        has_moe_layers: bool = False,
        timers: Any = None,
        *,
        shard_group: dist.ProcessGroup | None = None,
    ) -> None:
        op = "FP8Optimizer"
        if not isinstance(init_optimizer, LBAdamW):
            raise ValueError(
                f"{op}: expected an LBAdam, LBAdamW or DSAdam, got {type(init_optimizer).__name__}"
            )
        if hasattr(init_optimizer, "_has_masters"):
            raise ValueError(f"{op}: this optimizer is already inside another FP8Optimizer")
        unsupported = {
            "mpu": mpu is not None,
            "fused_adam_legacy": fused_adam_legacy,
            "has_moe_layers": has_moe_layers,
        }
        if given := [name for name, value in unsupported.items() if value]:
            raise ValueError(f"{op}: {given[0]} is not supported")
        arguments = dynamic_loss_args or {}
        value = initial_dynamic_scale if dynamic_loss_scale else static_loss_scale
        window, minimum = arguments.get("scale_window", 1000), arguments.get("min_scale", 1)
        self._scale = _loss_scale(value, dynamic_loss_scale, 2, window, minimum)
        self.delayed_shift = self.cur_hysteresis = arguments.get("delayed_shift", 1)
        self.consecutive_hysteresis = arguments.get("consecutive_hysteresis", False)
        self.cur_iter = 0
        self.clip_grad = clip_grad
        self.overflow = False
        self._global_grad_norm = 0.0

        self.optimizer = init_optimizer
        self._masters = Masters(self.param_groups, shard_group)
        _full_values.link(self._masters, init_optimizer)
        vars(init_optimizer)["_has_masters"] = True
        for slot in self._masters.slots:
            state = self.state.pop(slot.weight, None)
            if state and slot.master is not None:
                self.state[slot.master] = state

    @property
    def cur_scale(self) -> float:
        return self._scale.value

    @cur_scale.setter
    def cur_scale(self, value: float) -> None:
        self._scale._value.fill_(value)

    loss_scale = cur_scale

    @property
    def last_overflow_iter(self) -> int:
        """The last step that overflowed or ended a window."""
        return self.cur_iter - 1 - int(self._scale._clean_steps)

    @property
    def fp8_master_groups(self) -> list[list[Tensor]]:
        return self._masters.held_by_group(scaled=True)

    def get_lr(self) -> Any:
        return self.param_groups[0]["lr"]

    def set_lr(self, lr: float) -> None:
        for group in self.param_groups:
            group["lr"] = lr

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise ValueError("FP8Optimizer: add groups to the inner optimizer before wrapping it")

    def zero_grad(self, set_to_none: bool = True) -> None:
        for each in [slot.weight for slot in self._masters.slots] + self._masters.held:
            each.grad = None if set_to_none or each.grad is None else each.grad.zero_()

    def backward(
        self, loss: Tensor, create_graph: bool = False, retain_graph: bool = False
    ) -> None:
        scaled = loss.float() * self.cur_scale
        scaled.backward(create_graph=create_graph, retain_graph=retain_graph)

    def step(self, closure: Callable[[], float] | None = None) -> bool:  # type: ignore[override]
        """Returns whether a non-finite gradient made it skip the update. Clears the gradients."""
        if closure is not None:
            raise ValueError("FP8Optimizer: step does not take a closure")
        self._masters.take_gradients()
        controls = self._measure()
        self._global_grad_norm = 0.0 if controls.grad_norm is None else float(controls.grad_norm)
        self.overflow = bool(controls.skipped)
        if not self.overflow:
            factor = float(controls.clip_factors.get("default", 1))
            self._masters.follow_weights()
            # As under a GradScaler, the kernel divides each gradient as it reads it.
            divisor = torch.tensor(self.cur_scale / factor, dtype=torch.float32)
            vars(self.optimizer)["grad_scale"] = divisor
            try:
                self.optimizer.step()
            finally:
                vars(self.optimizer).pop("grad_scale", None)
            self._masters.publish()
        self.zero_grad()
        self._update_scale()
        return self.overflow

    def refresh_fp32_params(self) -> None:
        self._masters.follow_weights(always=True)

    def state_dict(self) -> dict[str, Any]:
        """Under ZeRO, this rank's shard."""
        return {
            "pumice_format": _FORMAT_VERSION,
            "optimizer_state_dict": self.optimizer.state_dict(),
            **{name: getattr(self, name) for name in _SCALE_KEYS + _OWN_KEYS},
            **self._masters.state_dict(),
        }

    def load_state_dict(
        self, state_dict: dict[str, Any], load_optimizer_states: bool = True
    ) -> None:
        self._load_shards([state_dict], load_optimizer_states)

    @torch.no_grad()
    def _load_shards(self, shards: Sequence[dict[str, Any]], load_optimizer_states: bool) -> None:
        """Takes what this rank holds from the state dicts of any number of ranks."""
        masters = self._checked_masters(shards)
        if load_optimizer_states:
            # It comes first, since it may still refuse; it then changes nothing itself.
            self.optimizer.load_state_dict(self._inner_state_dict(shards))
        vars(self).update(
            {name: shards[0][name] for name in _OWN_KEYS}, _scale=_scale_in(shards[0])
        )
        for master, saved in masters:
            master.copy_(saved.to(master.device))
        self._masters.publish()

    def _checked_masters(self, shards: Sequence[dict[str, Any]]) -> list[tuple[Tensor, Tensor]]:
        """Checks all but the inner optimizer's part, and pairs masters with their saved values."""
        for shard in shards:
            version = shard.get("pumice_format") if isinstance(shard, dict) else None
            if version != _FORMAT_VERSION:
                found = "one that it did not write" if version is None else f"format {version!r}"
                raise ValueError(
                    f"FP8Optimizer: expected a checkpoint of Pumice's format {_FORMAT_VERSION}, "
                    f"got {found}"
                )
            _scale_in(shard)
        return self._masters.matched(shards)

    def _inner_state_dict(self, shards: Sequence[dict[str, Any]]) -> dict[str, Any]:
        slots, held = self._masters.slots, {}
        for shard in shards:
            inner = shard.get("optimizer_state_dict")
            if not isinstance(inner, dict) or not isinstance(inner.get("state"), dict):
                raise ValueError(
                    "FP8Optimizer: expected the checkpoint's optimizer_state_dict to be a dict "
                    "that has a state"
                )
            for index, state in inner["state"].items():
                if not isinstance(index, int) or not 0 <= index < len(slots):
                    raise ValueError(
                        "FP8Optimizer: expected the checkpoint's state to be of parameters below "
                        f"{len(slots)}, got {index!r}"
                    )
                if slots[index].master is not None:
                    held[index] = state
        # The shards may be mapped files, and state that shared them would change when they do.
        return {**shards[0]["optimizer_state_dict"], "state": copy.deepcopy(held)}

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler replaces `step` by a local function.
        return {name: value for name, value in vars(self).items() if name != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _measure(self) -> _engine.Controls:
        op, masters = "FP8Optimizer", self._masters
        device = masters.slots[0].weight.device if masters.slots else torch.device("cpu")
        clipping = _engine.Clipping(self.clip_grad if self.clip_grad > 0 else None)
        batch = _engine.Batch(_C.StepOptions(), device, clipping)
        for master in masters.held:
            if master.grad is not None:
                batch.add(op, _engine.Slot(master), master.grad)
        peers = masters.shard_group if masters.rank_count > 1 else None
        return _engine.measure(op, [batch], self._scale._value, always=True, peers=peers)

    def _update_scale(self) -> None:
        """DeepSpeed's hysteresis spares the scale the first `delayed_shift - 1` overflows."""
        self.cur_iter += 1
        spared, largest = self.cur_hysteresis > 1, max(self.cur_scale, _LARGEST_SCALE)
        self._scale._update(torch.tensor(self.overflow, device="cpu"), spared)
        self._scale._value.clamp_(max=largest)
        if self.overflow:
            self.cur_hysteresis -= spared
        elif self.consecutive_hysteresis or not self._scale._clean_steps:
            self.cur_hysteresis = self.delayed_shift


def _scale_in(shard: dict[str, Any]) -> LossScale:
    """Also checks the checkpoint's other numbers."""
    for name in _SCALE_KEYS + _OWN_KEYS:
        value, may_be_infinite = shard.get(name), name in ("clip_grad", "scale_window")
        if (
            not isinstance(value, Real)
            or math.isnan(value)
            or (math.isinf(value) > may_be_infinite)
        ):
            raise ValueError(
                f"FP8Optimizer: expected the checkpoint's {name} to be a number, got {value!r}"
            )
    settings = {name: shard[name] for name in _SCALE_KEYS[:-1]}
    try:
        scale = _loss_scale(*settings.values())
    except ValueError as error:
        raise ValueError(f"FP8Optimizer: the checkpoint has {settings}; {error}") from error
    scale._clean_steps.fill_((shard["cur_iter"] - 1 - shard["last_overflow_iter"]) % scale.window)
    return scale
