"""The settings that torch's optimizers lack, and how saved groups leave them out.

torch.distributed.checkpoint refuses a checkpoint that lacks any key of the loading optimizer's
groups. So it is not shown the settings that torch's checkpoints, or those of format 1, never had.
"""

from collections import OrderedDict
from typing import Any

import torch
from torch.optim.optimizer import StateDict

from pumice.optim import wrappers
from pumice.optim.base import Group
from pumice.optim.checkpoint.common import VERSION_KEY
from pumice.optim.state import LEAN_DEFAULTS, StatefulOptimizer

_IN_FORMAT_1 = ("state_bits", "max_grad_norm", "clip_group", "percentile_clipping", VERSION_KEY)
# Those that came later, with their defaults.
LATER: Group = dict(LEAN_DEFAULTS)


class _Hidden(dict[str, Any]):
    """A value with no items for dcp to write or read.

    The key itself must stay, since `set_state_dict` looks up each one in a flattened state dict.
    """

    def values(self) -> Any:
        # Where a checkpoint does have the key, dcp.load would take a dict without tensors for a
        # sign of torch 2.3's layout, and then miss every other nested value.
        return [torch.empty(0)]

    def __reduce__(self) -> Any:
        return OrderedDict, ()


def without(group: Group) -> Group:
    return {k: v for k, v in group.items() if k not in _IN_FORMAT_1 and k not in LATER}


def hide(optimizer: StatefulOptimizer, state_dict: StateDict) -> None:
    for_dcp, has_twin = wrappers.is_inside_dcp(), hasattr(torch.optim, optimizer._RULE)
    for group in state_dict["param_groups"]:
        if for_dcp:
            names = [*LATER, *(_IN_FORMAT_1 if has_twin and group["state_bits"] == 32 else ())]
            group.update({name: _Hidden() for name in names if name in group})
            continue
        for name in (name for name, default in LATER.items() if group.get(name, ()) == default):
            del group[name]


def without_hidden(groups: list[Group]) -> list[Group]:
    def is_hidden(name: str, value: Any) -> bool:
        return (name in _IN_FORMAT_1 or name in LATER) and value == {}

    return [{k: v for k, v in group.items() if not is_hidden(k, v)} for group in groups]
