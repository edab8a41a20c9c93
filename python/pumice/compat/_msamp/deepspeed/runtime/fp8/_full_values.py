"""What DeepSpeed's `safe_get_full_*` and `safe_set_full_*` functions call on a parameter.

As under DeepSpeed's own ZeRO, every rank makes each call, and the owner's value counts.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pumice._engine import formats, rules
from pumice.compat._msamp.deepspeed.runtime.fp8._masters import Masters, MasterSlot
from pumice.fp8 import quantize

_MOMENTS = ("exp_avg", "exp_avg_sq")


class _Method(partial[Any]):
    def __reduce__(self) -> Any:
        """A copy or a pickle of the model leaves the optimizer behind."""
        return type(None), ()


def link(masters: Masters, optimizer: Optimizer) -> None:
    for slot in masters.trained:
        values = _FullValues(masters, slot, optimizer)
        vars(slot.weight).update(
            _hp_mapping=None,
            get_full_hp_param=_Method(values.get),
            set_full_hp_param=_Method(values.set),
            get_full_hp_grad=_Method(values.get_gradient),
            set_full_hp_grad=_Method(values.set_gradient),
        )


@dataclass
class _FullValues:
    """Without a `key`, the value is the master weight, and with one a moment."""

    masters: Masters
    slot: MasterSlot
    optimizer: Optimizer

    @torch.no_grad()
    def get(self, key: str | None = None) -> Tensor:
        slot = self.slot
        if key is None:
            slot.follow_weight()
            return self._from_owner(slot.master)
        state = {} if slot.master is None else self.optimizer.state.get(slot.master, {})
        form = formats.find(_moment(key), state)
        values = None if form is None else form.decode("FP8Optimizer", state, slot.weight.shape)
        return self._from_owner(values)

    @torch.no_grad()
    def set(self, value: Tensor, key: str | None = None) -> None:
        master, value = self.slot.master, self._like_weight(value)
        if key is not None:
            name = _moment(key).name
            if master is not None:
                self.optimizer.state[master][name] = value
            return
        if master is not None:
            master.copy_(value)
        self.masters.publish([self.slot])

    @torch.no_grad()
    def get_gradient(self) -> Tensor | None:
        """At stage 2, where only the owner keeps one."""
        gradient = None if self.slot.master is None else self.slot.master.grad
        exists = torch.tensor(float(gradient is not None), device=self.slot.weight.device)
        self.masters.share([exists], self.slot.owner)
        return self._from_owner(gradient) if exists else None

    @torch.no_grad()
    def set_gradient(self, value: Tensor) -> None:
        master, value = self.slot.master, self._like_weight(value)
        if master is not None:
            master.grad = (quantize(value, "float16") if self.slot.is_scaled else value).to(
                master.dtype
            )

    def _from_owner(self, value: Tensor | None) -> Tensor:
        weight = self.slot.weight
        full = torch.zeros(weight.shape, dtype=torch.float32, device=weight.device)
        if value is not None:
            # A scaled tensor is decoded to its nominal dtype, which may be coarser.
            full.copy_(value.float())
        self.masters.share([full], self.slot.owner)
        return full

    def _like_weight(self, value: Tensor) -> Tensor:
        weight = self.slot.weight
        full = torch.empty(weight.shape, dtype=torch.float32, device=weight.device)
        return full.copy_(value.reshape(weight.shape))


def _moment(key: str) -> rules.Moment:
    if key not in _MOMENTS:
        raise ValueError(f"FP8Optimizer: expected the state's key to be in {_MOMENTS}, got {key!r}")
    return next(each for each in rules.possible_moments("AdamW") if each.name == key)
