"""What `AdamW`'s checkpoints hold beyond the other optimizers': masters and the loss scale."""

import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from pumice.fp8._optim_state import MASTER
from pumice.fp8._quantize import quantize
from pumice.optim import _checkpoint, _sharded_checkpoint, _shards

if TYPE_CHECKING:
    from pumice.fp8._optim import AdamW

OWN_SETTINGS = ("bias_correction", "exp_avg_format", "exp_avg_sq_format", "loss_scale")


def publish(optimizer: "AdamW", state_dict: StateDict) -> None:
    """Puts plain values in place of our objects. A master then needs no scale for each shard."""
    scale = optimizer.loss_scale
    saved_scale = None if scale is None else scale.state_dict()
    for group in state_dict["param_groups"]:
        group["loss_scale"] = saved_scale
    for _, parameter, key, state in _checkpoint.saved_states(optimizer, state_dict):
        if MASTER in state:
            master = {MASTER: optimizer.state[parameter][MASTER].dequantize(torch.float32)}
            if _shards.is_distributed(parameter):
                master = _sharded_checkpoint.spread_like(parameter, master)
            state_dict["state"][key] = state | master


@dataclass
class Extras:
    """Takes them out of a checkpoint and checks them; once the rest is loaded, puts them in."""

    optimizer: "AdamW"
    masters: dict[Tensor, Tensor] = field(default_factory=dict)
    saved_scale: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.scale = self.optimizer.loss_scale

    def take(self, _: object, saved: StateDict) -> StateDict:
        op = self.optimizer._name
        _checkpoint.check_outline(op, self.optimizer, saved)
        self.saved_scale = saved["param_groups"][0].get("loss_scale")
        if self.scale is not None and self.saved_scale is not None:
            copy.deepcopy(self.scale).load_state_dict(self.saved_scale)

        states = dict(saved["state"])
        for _, parameter, key, state in _checkpoint.saved_states(self.optimizer, saved):
            if MASTER in state:
                where = f"{op}: parameter {key} of the checkpoint"
                self.masters[parameter] = _own_master(where, parameter, state.pop(MASTER))
                states[key] = state
        groups = [
            _in_our_terms(op, group) | {"loss_scale": self.scale} for group in saved["param_groups"]
        ]
        return {**saved, "state": states, "param_groups": groups}

    def put(self, _: object) -> None:
        # Whether the loss is scaled is up to the training loop, so that stays as it was.
        self.optimizer.loss_scale = self.scale
        if self.scale is not None and self.saved_scale is not None:
            self.scale.load_state_dict(self.saved_scale)
        for parameter, master in self.masters.items():
            self.optimizer.state[parameter][MASTER] = master


def _own_master(where: str, parameter: Tensor, saved: Any) -> Tensor:
    _checkpoint.check_tensor(where, MASTER, saved, parameter.shape, torch.float32)
    own = _sharded_checkpoint.localized(where, (), parameter, {MASTER: saved}, None)[MASTER]
    return quantize(own.detach().to(parameter.device), "float16")


def _in_our_terms(op: str, group: dict[str, Any]) -> dict[str, Any]:
    if "exp_avg_format" in group:
        return dict(group)
    if "amsgrad" not in group:
        raise ValueError(f"{op}: the checkpoint belongs to an optimizer other than Adam or AdamW")
    if group["amsgrad"]:
        raise ValueError(f"{op}: the checkpoint has amsgrad=True, which is not supported")
    dropped = ("amsgrad", "state_bits", "foreach", "fused", "capturable")
    return {"bias_correction": True} | {k: v for k, v in group.items() if k not in dropped}
