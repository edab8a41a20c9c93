"""Reads checkpoints into apex's layout: float32 moments, and a step count in each group."""

from collections.abc import Sequence

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from pumice._engine import formats
from pumice.optim.checkpoint import common
from pumice.optim.state import step_count

MASTER = "master_weight"


def read(
    op: str, optimizer: Optimizer, saved: StateDict, moments: Sequence[str], keeps_masters: bool
) -> common.Converted:
    """apex's own, or torch's of the same rule."""
    common.check_outline(op, optimizer, saved)
    groups = common.merged_groups(optimizer, saved["param_groups"])
    for merged in groups:
        if unsupported := [name for name in ("amsgrad", "maximize") if merged.get(name)]:
            raise ValueError(f"{op}: the checkpoint has {unsupported[0]}=True, which apex lacks")
        if "step" in merged:
            merged["step"] = step_count(op, merged["step"])

    states = {}
    shared: set[int] = set()
    for index, parameter, key, state in common.saved_states(optimizer, saved):
        where, group = f"{op}: parameter {key} of the checkpoint", groups[index]
        if "step" in state and "step" not in saved["param_groups"][index]:
            # torch counts for each parameter, and apex every step that a group has taken.
            group["step"] = max(group.get("step", 0), step_count(where, state.pop("step")))
        names = [*moments, *([MASTER] if MASTER in state else [])]
        if unknown := sorted(state.keys() - set(names)):
            raise ValueError(f"{where} has {unknown}, which belong to another optimizer")
        for name in names:
            common.check_tensor(where, name, state.get(name), parameter.shape)
        # Some frameworks fill the state with zeros before the first step.
        if len(moments) > 1 and "step" not in group and any(state[n].any() for n in moments):
            raise ValueError(f"{where} has state, but its group has no step")
        if not keeps_masters:
            state.pop(MASTER, None)
        form = (torch.float32, parameter.numel(), parameter.device)
        is_ready = all(formats.is_buffer(each, *form) for each in state.values())
        if not (is_ready and common.is_shareable(state, shared)):
            for name, values in state.items():
                state[name] = formats.zeros(values.shape, torch.float32, parameter.device).copy_(
                    values
                )
        states[parameter] = state
    return groups, states
