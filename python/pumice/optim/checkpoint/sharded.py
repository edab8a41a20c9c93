"""Turns each rank's state into a checkpoint of whole tensors, and back. See docs/checkpoints.md.

torch.distributed.checkpoint fills the state dict of the optimizer that loads, so every key and
shape must be what one process has. Shards can need a few more scales than that shape holds, and a
reader needs the cuts. Both travel in the group's version, the one value of ours that has no shape.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from pumice._engine import rules, shards
from pumice._engine.exchange import Exchange
from pumice._engine.rules import Moment
from pumice.optim.checkpoint import blocks, common
from pumice.optim.checkpoint.common import SHARDED_VERSION, VERSION_KEY
from pumice.optim.state import HISTORY, StatefulOptimizer, step_count

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# {"cuts": [...], "step": ..., "NAME_scales": {"checksum": ..., "rest": [...]}, ...}
Packing = dict[str, Any]

_NOT_PER_WEIGHT = ("step", HISTORY)


class Exposed(NamedTuple):
    """A tensor of the state that a state dict shares, and that `dcp.load` may so overwrite."""

    tensor: Tensor
    version: int
    # These are codes, and the state dict has only a copy of their scales.
    is_packed: bool


def publish(optimizer: StatefulOptimizer, state_dict: StateDict) -> list[Exposed]:
    """Rewrites the state of DTensor parameters. If any has scales to pack, every rank must call."""
    op, moments = optimizer._name, rules.possible_moments(optimizer._RULE)
    shared: list[tuple[Tensor, bool]] = []
    layout: list[shards.Shard] = []
    joined: list[Tensor] = []
    owners: list[tuple[int, Any, str, blocks.Cuts]] = []
    for index, parameter, key, state in common.saved_states(optimizer, state_dict):
        coded = common.coded_in(moments, state)
        shared += [(state[moment.scales_key], False) for moment in coded]
        if not shards.is_distributed(parameter):
            continue
        published = state_dict["state"][key] = spread_like(parameter, state)
        if not coded:
            continue
        cuts, box = blocks.layout_of(op, parameter)
        for moment in coded:
            name, scales = moment.scales_key, state[moment.scales_key]
            if blocks.lines_up(parameter, cuts):
                count = blocks.block_count(parameter.numel())
                fits = scales.numel() == count
                published[name] = scales if fits else _spread(parameter, scales, (count,))
                continue
            every = scales.new_zeros(blocks.scale_count(cuts))
            if blocks.volume(box):
                every[dict(blocks.cells(cuts))[box]] = scales
            layout.append(shards.shard_of(op, parameter))
            joined.append(every)
            owners.append((index, key, name, cuts))
            shared.append((state[moment.values_key], True))

    exchange = Exchange(layout)
    exchange.add_up(joined)
    # A rank that had no gradient has counted fewer steps.
    counts = [int(state_dict["state"][key]["step"]) for _, key, _, _ in owners]
    steps = exchange.over_shards(torch.tensor(counts, device="cpu"), largest=True).tolist()
    groups = state_dict["param_groups"]
    packings: dict[int, dict[int, Packing]] = {}
    for shard, every, step, owner in zip(layout, joined, steps, owners, strict=True):
        index, key, name, cuts = owner
        count = blocks.block_count(shard.parameter.numel())
        # Negated, so that a reader that has lost the cuts refuses them.
        packed = state_dict["state"][key][name] = -every[:count]
        position = groups[index]["params"].index(key)
        packing = packings.setdefault(index, {}).setdefault(position, {"cuts": cuts, "step": step})
        packing[name] = {"checksum": _checksum(packed), "rest": every[count:].tolist()}
    for index, packing_at in packings.items():
        groups[index][VERSION_KEY] = SHARDED_VERSION + json.dumps(packing_at)
    return [
        Exposed(each, each._version, packed) for each, packed in shared if not each.is_inference()
    ]


def check_not_overwritten(op: str, exposed: Sequence[Exposed]) -> None:
    """`dcp.load` writes through a state dict into the state, before anything can convert it."""
    for tensor, version, packed in exposed:
        if tensor._version != version and (packed or (tensor < 0).any()):
            raise RuntimeError(
                f"{op}: a checkpoint was read into the optimizer's state dict, but its 8-bit "
                "blocks may not line up; pass that to set_state_dict or load_state_dict"
            )


def spread_like(parameter: "DTensor", state: Mapping[str, Any]) -> dict[str, Any]:
    """`state`, with the tensors that have an element for each local weight as DTensors."""
    held = shards.local(parameter).shape
    return {
        name: _spread(parameter, value, parameter.shape)
        if _is_per_weight(name, value) and value.shape == held
        else value
        for name, value in state.items()
    }


def _is_per_weight(name: str, value: Any) -> bool:
    return isinstance(value, Tensor) and not (name in _NOT_PER_WEIGHT or name.endswith("_scales"))


def _spread(parameter: "DTensor", values: Tensor, shape: Sequence[int]) -> Tensor:
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    # `from_local` would move offloaded state to the mesh's device.
    meta = TensorMeta(torch.Size(shape), torch.empty(shape, device="meta").stride(), values.dtype)
    spec = DTensorSpec(parameter.device_mesh, parameter.placements, meta)
    return DTensor(values, spec, requires_grad=False)


def _checksum(scales: Tensor) -> int:
    return int(scales.contiguous().view(torch.int32).sum(dtype=torch.int64))


def packings_in(op: str, saved: StateDict) -> dict[Any, Packing]:
    """By the checkpoint's key for each parameter that has packed scales."""
    result = {}
    for group in saved["param_groups"]:
        version = group.get(VERSION_KEY)
        if not isinstance(version, str):
            continue
        try:
            for position, packing in json.loads(version.removeprefix(SHARDED_VERSION)).items():
                result[group["params"][int(position)]] = dict(packing)
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise ValueError(
                f"{op}: the checkpoint's record of its shards is damaged, or is for other "
                f"parameter groups ({error})"
            ) from None
    return result


def localized(
    where: str,
    moments: Sequence[Moment],
    parameter: Tensor,
    saved: dict[str, Any],
    packing: Packing | None,
) -> dict[str, Any]:
    """The state as if one process had saved it for this rank's part of the parameter alone."""
    result = dict(saved)
    if packing is None and not any(map(shards.is_distributed, (parameter, *saved.values()))):
        return result
    for name, _ in moments:
        if name in saved:
            common.check_tensor(where, name, saved[name], parameter.shape)
    for name, value in saved.items():
        if _is_per_weight(name, value) and value.shape == parameter.shape:
            result[name] = _own_part(where, parameter, value)

    for moment in common.coded_in(moments, saved):
        common.check_coded(where, moment, parameter.shape, saved)
        scales = saved[moment.scales_key]
        own_cuts, box = blocks.layout_of(where, parameter)
        if not packing and _lies_like(parameter, scales) and blocks.lines_up(parameter, own_cuts):
            result[moment.scales_key] = shards.local(scales)
            continue
        scales, cuts = shards.whole(scales).to(parameter.device), blocks.uncut(parameter.shape)
        if packing:
            scales, cuts = _unpacked(where, moment.scales_key, scales, packing, parameter.shape)
            _check_not_outdated(where, saved, packing)
        common.check_scales(where, moment.scales_key, scales)
        codes = result[moment.values_key].to(parameter.device)
        result |= blocks.reblocked(where, moment, codes, scales, cuts, box)
    return result


def _check_not_outdated(where: str, saved: Mapping[str, Any], packing: Packing) -> None:
    """A state dict's codes and count follow later steps, but its packed scales are a copy."""
    step = step_count(where, saved.get("step"))
    if step > (taken := step_count(where, packing.get("step", step))):
        raise ValueError(
            f"{where} has the scales of step {taken} but counts {step} steps, since its state dict "
            "was kept while training went on; take a new one for every save, or keep a deep copy"
        )


def _lies_like(parameter: Tensor, value: Tensor) -> bool:
    return (
        shards.is_distributed(parameter)
        and shards.is_distributed(value)
        and (value.device_mesh, value.placements) == (parameter.device_mesh, parameter.placements)
    )


def _own_part(where: str, parameter: Tensor, value: Tensor) -> Tensor:
    if _lies_like(parameter, value):
        mine = shards.local(value)
    else:
        mine = blocks.part(shards.whole(value), blocks.layout_of(where, parameter)[1])
    # Empty shards come in several shapes.
    return mine if mine.numel() else mine.reshape(shards.local(parameter).shape)


def _unpacked(
    where: str, name: str, packed: Tensor, packing: Packing, shape: Sequence[int]
) -> tuple[Tensor, blocks.Cuts]:
    try:
        cuts = packing["cuts"]
        scales = torch.cat([-packed, packed.new_tensor(packing[name]["rest"])])
        matches = (
            packing[name]["checksum"] == _checksum(packed)
            and [[each[0], each[-1]] for each in cuts] == blocks.uncut(shape)
            and all(a < b for each in cuts for a, b in itertools.pairwise(each))
            and blocks.scale_count(cuts) == len(scales)
        )
    except (LookupError, TypeError, ValueError, RuntimeError):
        matches = False
    if not matches:
        raise ValueError(
            f"{where}: {name} does not match the record of its shards; it is damaged, or the "
            "parameters are in other groups or another order than they were saved in"
        )
    return scales, cuts
