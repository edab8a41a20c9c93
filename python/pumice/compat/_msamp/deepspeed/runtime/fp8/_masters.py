"""The precise copies of a model's weights, which under ZeRO are divided among the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from pumice.distributed._internal import assign_owners, broadcast
from pumice.fp8 import ScaledTensor, quantize


@dataclass
class MasterSlot:
    """A place in the optimizer. `owner` is None for a frozen weight, `master` on other ranks."""

    weight: Tensor
    owner: int | None
    master: Tensor | None = None
    version: object = None

    @property
    def is_scaled(self) -> bool:
        return isinstance(self.weight, ScaledTensor)

    @torch.no_grad()
    def follow_weight(self, always: bool = False) -> None:
        """Elements that were given new values, as by `load_state_dict`, renew their master."""
        if self.master is None or _is_alias(self.master, self.weight):
            return
        # A write through `.data` leaves no trace in an ordinary tensor's version.
        if self.is_scaled and not always and self.version == _version_of(self.weight):
            return
        rounded: Tensor
        if isinstance(self.master, ScaledTensor):
            rounded = self.master.recast("e4m3")
            # An edit too small to show in E4M3 must not replace the finer master.
            cast(ScaledTensor, self.weight).recast_("e4m3")
        else:
            rounded = self.master.to(self.weight.dtype)
        # A mask applied at every step must not cost the other elements their small updates.
        values = self.weight.float()
        renewed = torch.where(rounded.float() != values, values, self.master.float())
        if not (self.is_scaled and torch.equal(renewed, self.master.float())):
            self.master.copy_(renewed)
        self.version = _version_of(self.weight)


class Masters:
    """Points `param_groups` at master weights, then narrows the scaled weights to E4M3.

    With `shard_group`, each master lives on one of its ranks. The others put an empty tensor in
    its place, so that a parameter has one number in every rank's checkpoint and rounding noise.
    """

    @torch.no_grad()
    def __init__(
        self, param_groups: list[dict[str, Any]], shard_group: dist.ProcessGroup | None
    ) -> None:
        self.shard_group = shard_group
        self.rank = 0 if shard_group is None else shard_group.rank()
        self.rank_count = 1 if shard_group is None else shard_group.size()
        self.groups = [
            [MasterSlot(each, None) for each in group["params"]] for group in param_groups
        ]
        self.slots = [slot for group in self.groups for slot in group]
        self.trained = [slot for slot in self.slots if slot.weight.requires_grad]
        sizes = [slot.weight.numel() for slot in self.trained]
        owners = assign_owners(sizes, self.rank_count)
        for slot, owner in zip(self.trained, owners, strict=True):
            slot.owner = owner
            if owner == self.rank:
                slot.master = _master_of(slot.weight)
            if isinstance(slot.weight, ScaledTensor):
                slot.weight.recast_("e4m3")
            slot.version = _version_of(slot.weight)
        for group, slots in zip(param_groups, self.groups, strict=True):
            group["params"] = [torch.empty(0) if s.master is None else s.master for s in slots]
        self.held = [slot.master for slot in self.slots if slot.master is not None]

    @torch.no_grad()
    def take_gradients(self) -> None:
        """Adds the weights' gradients to their masters', and frees them."""
        if any(slot.owner is None and slot.weight.grad is not None for slot in self.slots):
            raise RuntimeError(
                "FP8Optimizer: a parameter that was frozen when the optimizer was built has a "
                "gradient; build a new optimizer to train it"
            )
        for slot in self.trained:
            gradient, slot.weight.grad = slot.weight.grad, None
            if gradient is None or slot.master is None:
                continue
            if slot.master.grad is not None:
                gradient = slot.master.grad.float() + gradient.float()
                # An E4M3 sum would stop growing after 16 equal terms.
                gradient = quantize(gradient, "float16") if slot.is_scaled else gradient
            slot.master.grad = gradient.to(slot.master.dtype)

    def follow_weights(self, always: bool = False) -> None:
        for slot in self.trained:
            slot.follow_weight(always)

    @torch.no_grad()
    def publish(self, slots: Sequence[MasterSlot] = ()) -> None:
        """Rounds masters, by default all, into their weights on every rank."""
        slots = slots or self.trained
        for slot in slots:
            if slot.master is not None and not _is_alias(slot.master, slot.weight):
                slot.weight.copy_(slot.master)
        for owner in range(self.rank_count):
            self.share([slot.weight for slot in slots if slot.owner == owner], owner)
        for slot in slots:
            slot.version = _version_of(slot.weight)

    def share(self, tensors: Sequence[Tensor], owner: int | None) -> None:
        if self.rank_count > 1 and owner is not None:
            broadcast(tensors, owner, self.shard_group)

    def held_by_group(self, scaled: bool) -> list[list[Tensor]]:
        return [
            [slot.master for slot in group if slot.master is not None and slot.is_scaled == scaled]
            for group in self.groups
        ]

    def state_dict(self) -> dict[str, Any]:
        # Loading makes the weights from the masters, which would undo a write since the last step.
        self.follow_weights()
        return {
            "fp8_master_groups": self.held_by_group(scaled=True),
            "fp32_groups_flat": [
                torch.cat([each.flatten() for each in group]) if group else torch.empty(0)
                for group in self.held_by_group(scaled=False)
            ],
            "layout": self._layout(),
            "held": [[slot.master is not None for slot in group] for group in self.groups],
        }

    def matched(self, shards: Sequence[dict[str, Any]]) -> list[tuple[Tensor, Tensor]]:
        """Each master of this rank with its saved value, from whichever shard has it."""
        saved: dict[int, Tensor] = {}
        for shard in shards:
            if (layout := shard.get("layout")) != self._layout():
                raise ValueError(
                    "FP8Optimizer: expected a checkpoint whose parameters' (shape, is scaled) are "
                    f"{self._layout()}, got {layout}"
                )
            for name in ("held", "fp8_master_groups", "fp32_groups_flat"):
                _check_list(name, shard.get(name), len(self.groups))
            for index, group in enumerate(self.groups):
                saved |= {id(slot): value for slot, value in _saved_masters(shard, index, group)}
        if any(slot.master is not None and id(slot) not in saved for slot in self.slots):
            raise ValueError(
                "FP8Optimizer: the checkpoint lacks some of this rank's master weights; "
                "it is another rank's shard, or they were frozen"
            )
        return [(slot.master, saved[id(slot)]) for slot in self.slots if slot.master is not None]

    def _layout(self) -> list[list[tuple[list[int], bool]]]:
        return [[(list(s.weight.shape), s.is_scaled) for s in group] for group in self.groups]


def _saved_masters(
    shard: dict[str, Any], index: int, group: list[MasterSlot]
) -> list[tuple[MasterSlot, Tensor]]:
    flags = shard["held"][index]
    _check_list(f"held[{index}]", flags, len(group))
    scaled = [s for s, flag in zip(group, flags, strict=True) if flag and s.is_scaled]
    plain = [s for s, flag in zip(group, flags, strict=True) if flag and not s.is_scaled]

    values = shard["fp8_master_groups"][index]
    _check_list(f"fp8_master_groups[{index}]", values, len(scaled))
    for position, (slot, value) in enumerate(zip(scaled, values, strict=True)):
        _check_tensor(f"fp8_master_groups[{index}][{position}]", value, slot.weight.shape)

    flat, sizes = shard["fp32_groups_flat"][index], [slot.weight.numel() for slot in plain]
    _check_tensor(f"fp32_groups_flat[{index}]", flat, [sum(sizes)])
    pieces = flat.split(sizes) if plain else []
    shaped = [piece.view(slot.weight.shape) for slot, piece in zip(plain, pieces, strict=True)]
    return list(zip(scaled + plain, [*values, *shaped], strict=True))


def _check_list(name: str, value: object, length: int) -> None:
    if not isinstance(value, list | tuple) or len(value) != length:
        found = f"{len(value)}" if isinstance(value, list | tuple) else type(value).__name__
        raise ValueError(
            f"FP8Optimizer: expected the checkpoint's {name} to be a list of {length}, got {found}"
        )


def _check_tensor(name: str, value: object, shape: Sequence[int]) -> None:
    found = type(value).__name__
    if isinstance(value, Tensor):
        if value.is_floating_point() and list(value.shape) == list(shape) and not value.is_meta:
            return
        found = f"{value.dtype} of shape {list(value.shape)} on {value.device}"
    raise ValueError(
        f"FP8Optimizer: expected the checkpoint's {name} to be floating-point values of shape "
        f"{list(shape)}, got {found}"
    )


def _master_of(weight: Tensor) -> Tensor:
    """A float32 weight is its own master, under a second name that has its own gradient."""
    if isinstance(weight, ScaledTensor):
        return weight.recast("float16")
    return weight.detach().float()


def _version_of(weight: Tensor) -> object:
    return weight._version, weight._store.revision if isinstance(weight, ScaledTensor) else None


def _is_alias(master: Tensor, weight: Tensor) -> bool:
    return not isinstance(weight, ScaledTensor) and master.data_ptr() == weight.data_ptr()
