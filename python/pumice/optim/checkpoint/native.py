"""Reads the native optimizers' checkpoints and torch's, and writes torch's."""

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from pumice._engine import formats, rules, shards
from pumice._engine.formats import State, StoredMoment
from pumice._engine.slots import HISTORY_LENGTH
from pumice.optim.base import Group
from pumice.optim.checkpoint import bitsandbytes_import, common, sharded
from pumice.optim.checkpoint.common import VERSION_KEY, check_tensor
from pumice.optim.state import HISTORY, StatefulOptimizer, step_count

# Settings that tell rules apart. LARS's state looks like SGD's, and LAMB's like Adam's.
_TORCH_MARKS = frozenset({"amsgrad", "nesterov", "centered", "lr_decay"})
_RULE_MARKS = _TORCH_MARKS | {"bias_correction", "trust_coefficient", "exp_avg_format"}
# A moment that a setting switches on is made at the next step. The others must be there.
_SWITCHED = ("momentum_buffer", "max_exp_avg_sq")
# The codes of these formats can spell values that no moment has.
_FLOAT_CODES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "float16": torch.float16}


def read(optimizer: StatefulOptimizer, saved: StateDict) -> common.Converted:
    op = optimizer._name
    common.check_outline(op, optimizer, saved)
    saved_groups, states = bitsandbytes_import.translated(optimizer, saved)
    groups = common.merged_groups(optimizer, saved_groups, *optimizer._IMPLIED)
    for group, saved_group, merged in zip(
        optimizer.param_groups, saved_groups, groups, strict=True
    ):
        _check_rule(op, group, saved_group)
        optimizer._check_group(merged)
        merged[VERSION_KEY] = common.FORMAT_VERSION
    optimizer._check_groups(groups)

    packings, moments = sharded.packings_in(op, saved), rules.possible_moments(optimizer._RULE)
    converted: dict[Tensor, State] = {}
    shared: set[int] = set()
    for index, parameter, key, state in states:
        where, group = f"{op}: parameter {key} of the checkpoint", groups[index]
        if optimizer._TAKES_SPARSE:
            state.update({k: v.to_dense() for k, v in state.items() if getattr(v, "is_sparse", 0)})
        own = sharded.localized(where, moments, parameter, state, packings.get(key))
        own = _checked(optimizer, group, shards.local(parameter), where, own)
        present = [moment for moment in moments if formats.find(moment, own)]
        new = optimizer._completed(
            group, optimizer._stored(group, present, parameter), parameter, own
        )
        # All of a parameter's tensors are shared or none, so a dict that is kept stays consistent.
        if _memory(new) != _memory(state) or not common.is_shareable(new, shared):
            new = new | {key: new[key].clone() for key in new if new[key] is own.get(key)}
        converted[parameter] = new
    return groups, converted


def _check_rule(op: str, group: Group, saved: Group) -> None:
    """Other libraries' settings say too little, so only their state is checked."""
    if VERSION_KEY not in saved and _TORCH_MARKS.isdisjoint(saved):
        return
    if differing := sorted(name for name in _RULE_MARKS if (name in group) != (name in saved)):
        raise ValueError(
            f"{op}: the checkpoint belongs to another optimizer; only one of the two has "
            f"the settings {differing}"
        )


def _checked(
    optimizer: StatefulOptimizer, group: Group, weight: Tensor, where: str, saved: State
) -> State:
    """The state in the rule's own terms."""
    forms = [
        formats.stored_as(moment, format)
        for moment in rules.possible_moments(optimizer._RULE)
        for format in optimizer._saved_formats(group, moment)
    ]
    known = {"step", HISTORY}.union(*(each.keys for each in forms))
    if unknown := [name for name in saved if name not in known]:
        raise ValueError(f"{where} has {unknown}, which belong to another optimizer")
    for each in forms:
        if not saved.keys().isdisjoint(each.keys):
            _check_moment(where, each, weight.shape, saved)
    saved = optimizer._from_torch(group, saved)
    if not rules.row(optimizer._RULE).needs_step:
        saved = {"step": 1} | saved
    step_count(where, saved.get("step"))
    for moment in rules.active_moments(optimizer._options(group, 0.0)):
        if not formats.find(moment, saved) and moment.name not in _SWITCHED:
            raise ValueError(f"{where} lacks {moment.name}")
    if HISTORY in saved:
        check_tensor(where, HISTORY, saved[HISTORY], (HISTORY_LENGTH,))
        common.check_magnitudes(where, HISTORY, saved[HISTORY])
    return saved


def _check_moment(where: str, stored: StoredMoment, shape: torch.Size, saved: State) -> None:
    key, is_signed = stored.values_key, stored.moment.signed
    if not stored.is_coded:
        check_tensor(where, key, saved[key], shape)
        if not is_signed and (saved[key] < 0).any():
            raise ValueError(f"{where}: {key} holds negative values")
        return
    common.check_coded(where, stored, shape, saved)
    common.check_scales(where, stored.scales_key, saved[stored.scales_key])
    if dtype := _FLOAT_CODES.get(stored.format):
        levels = saved[key].view(dtype).half()
        common.check_magnitudes(where, key, levels.abs() if is_signed else levels)


def _memory(state: State) -> dict[str, object]:
    tensors = {key: shards.local(each) for key, each in state.items() if isinstance(each, Tensor)}
    return {key: (each.data_ptr(), each.shape) for key, each in tensors.items()}


@torch.no_grad()
def export(optimizer: StatefulOptimizer) -> StateDict:
    own = Optimizer.state_dict(optimizer)
    groups = [
        {key: value for key, value in group.items() if key not in common.OWN_SETTINGS}
        for group in own["param_groups"]
    ]
    states = {}
    for index, parameter, key, state in common.saved_states(optimizer, own):
        if state["step"] == 0:
            # Every step was skipped. torch's SGD would dampen its first one, given a buffer.
            continue
        weight = shards.local(parameter)
        outline = torch.empty_strided(weight.shape, weight.stride(), device="meta")
        plain = {"step": torch.as_tensor(state["step"], dtype=torch.float32, device="cpu").clone()}
        for moment in rules.possible_moments(optimizer._RULE):
            if found := formats.find(moment, state):
                values = found.decode(optimizer._name, state, weight.shape)
                # torch's fused kernels take the parameter's strides for its moments' too.
                laid_out = torch.empty_like(outline, dtype=torch.float32, device=values.device)
                plain[moment.name] = laid_out.copy_(values)
        plain = optimizer._to_torch(groups[index], plain)
        states[key] = (
            sharded.spread_like(parameter, plain) if shards.is_distributed(parameter) else plain
        )
    return {"state": states, "param_groups": groups}
