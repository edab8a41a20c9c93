"""Puts a bitsandbytes checkpoint into a native optimizer's terms."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from pumice import _C
from pumice._engine import rules, shards
from pumice.optim.base import Group
from pumice.optim.checkpoint import bitsandbytes_layout as layout
from pumice.optim.checkpoint import bitsandbytes_reader as reader
from pumice.optim.checkpoint import own_settings
from pumice.optim.checkpoint.common import check_tensor, merged_groups, saved_states
from pumice.optim.state import HISTORY, StatefulOptimizer

States = Iterator[tuple[int, Tensor, Any, dict[str, Any]]]

# LARS's default. Checkpoints do not record it.
_MAX_UNORM = 0.02


def translated(optimizer: StatefulOptimizer, saved: StateDict) -> tuple[list[Group], States]:
    """The groups and, decoded one at a time, the states. Other checkpoints pass through."""
    op, groups = optimizer._name, saved["param_groups"]
    options = optimizer._options(optimizer._IMPLIED | optimizer.defaults, 0.0)
    trust = options.trust
    if _is_from_pytorch_lars(optimizer, groups):
        if trust != _C.Trust.lars:
            raise ValueError(f"{op}: expected a checkpoint of {op}, got one of PytorchLARS")
        plain = [
            {k: v for k, v in own_settings.without(group).items() if k != "max_unorm"}
            | {"trust_coefficient": own["trust_coefficient"]}
            for group, own in zip(groups, optimizer.param_groups, strict=True)
        ]
        return plain, _pytorch_lars_states(optimizer, saved)
    if not _is_from_bitsandbytes(saved):
        return groups, saved_states(optimizer, saved)

    family = next(f for f in layout.FAMILIES if rules.row(f.name).options().rule == options.rule)
    reader.check_rule(op, family, optimizer.param_groups, saved)
    _check_trust(op, family, trust != _C.Trust.none, saved)
    # With the settings that it lacks, the checkpoint has the marks of the optimizer's own rule.
    groups = merged_groups(optimizer, [_group(optimizer, family, group) for group in groups])
    return groups, _states(optimizer, family, saved, trust == _C.Trust.lars)


def _is_from_pytorch_lars(optimizer: StatefulOptimizer, groups: list[Group]) -> bool:
    return "max_unorm" not in optimizer.defaults and all(
        "max_unorm" in group and "betas" not in group for group in groups
    )


def _is_from_bitsandbytes(saved: StateDict) -> bool:
    groups, states = saved["param_groups"], saved["state"].values()
    if any(reader.RULE_KEY in group for group in groups):
        return True
    if any(states):
        return any("state1" in state or reader.NESTED in state for state in states)
    # torch's groups and Pumice's have `maximize`.
    return all("betas" in g and "eps" in g and not {"maximize", "amsgrad"} & set(g) for g in groups)


def _check_trust(op: str, family: layout.Family, has_trust: bool, saved: StateDict) -> None:
    states = [reader.flattened(state) for state in saved["state"].values() if state]
    # Biases are often exempt from LAMB's and LARS's scaling, so one scaled tensor decides.
    if states and any(layout.UPDATE_NORM in state for state in states) != has_trust:
        scaled = {"Adam": "LAMB", "SGD": "LARS"}.get(family.name, f"{family.name} with max_unorm")
        found = family.name if has_trust else scaled
        raise ValueError(f"{op}: expected a checkpoint of {op}, got one of bitsandbytes' {found}")


def _group(optimizer: StatefulOptimizer, family: layout.Family, saved: Group) -> Group:
    if not saved.get("adam_w_mode", True):
        raise ValueError(f"{optimizer._name}: the checkpoint has adam_w_mode=False (not supported)")
    implied = {
        "decoupled_weight_decay": True,
        "centered": False,
        "lr_decay": 0,
        "initial_accumulator_value": 0,
    }
    known = optimizer.defaults | optimizer._IMPLIED
    own = {"betas", "eps", reader.RULE_KEY, *family.settings, *family.ignored}
    group = {k: v for k, v in saved.items() if k not in own or k in known}
    meanings = implied | family.named_betas(saved)
    return group | {k: v for k, v in meanings.items() if k in known}


def _states(
    optimizer: StatefulOptimizer, family: layout.Family, saved: StateDict, is_lars: bool
) -> States:
    op = optimizer._name
    for index, parameter, key, state in reader.read_states(op, family, optimizer, saved):
        result = {k: v for k, v in state.items() if k not in layout.TENSOR_KEYS}
        for moment in family.moments + family.extra:
            if moment.values in state:
                rows = moment.rows(moment.decoded(op, state, parameter.device))
                result |= zip(moment.names, rows, strict=True)
        if layout.NORM_HISTORY in state:
            result[HISTORY] = state[layout.NORM_HISTORY]
        if is_lars:
            # bitsandbytes' blockwise kernels neither measure the update nor clip it.
            clipped = bool(state.get(layout.UPDATE_NORM, 0) > 0)
            lr = saved["param_groups"][index]["lr"]
            result["momentum_buffer"] = _displacement(
                result["momentum_buffer"], parameter, lr, _MAX_UNORM if clipped else 0
            )
        yield index, parameter, key, result


def _pytorch_lars_states(optimizer: StatefulOptimizer, saved: StateDict) -> States:
    for index, parameter, key, state in saved_states(optimizer, saved):
        if (momentum := state.get("momentum_buffer")) is not None:
            where = f"{optimizer._name}: parameter {key} of the checkpoint"
            check_tensor(where, "momentum_buffer", momentum, parameter.shape)
            group = saved["param_groups"][index]
            state["momentum_buffer"] = _displacement(
                momentum.to(parameter.device), parameter, group["lr"], group["max_unorm"]
            )
        yield index, parameter, key, state


def _displacement(momentum: Tensor, parameter: Tensor, lr: float, max_unorm: float) -> Tensor:
    """How far the last step moved the weight, which is what the native LARS's momentum holds."""
    weight = shards.whole(parameter)
    limit = max_unorm * float(torch.linalg.vector_norm(weight, dtype=torch.float32))
    norm = float(torch.linalg.vector_norm(momentum, dtype=torch.float32))
    return momentum.float() * (float(lr) * (limit / norm if 0 < limit < norm else 1))
