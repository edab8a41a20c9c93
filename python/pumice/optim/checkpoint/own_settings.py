"""The settings that torch's optimizers lack, and how saved groups leave them out.

torch.distributed.checkpoint refuses a checkpoint that lacks any key of the loading optimizer's
groups. So it is not shown the settings that torch's checkpoints, or those of format 1, never had.
"""

from collections import OrderedDict
from itertools import product
from typing import Any

import torch
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import StateDict

from pumice.optim import wrappers
from pumice.optim.base import Group
from pumice.optim.checkpoint.common import VERSION_KEY
from pumice.optim.state import LEAN_DEFAULTS, REMAINDER, StatefulOptimizer

_IN_FORMAT_1 = ("state_bits", "max_grad_norm", "clip_group", "percentile_clipping", VERSION_KEY)
# Those that came later, with their defaults.
LATER: Group = dict(LEAN_DEFAULTS)
# In a saved group: (position, shape) of the parameters whose 4-bit codes are stored as vectors.
ODD_SHAPES = "odd_shapes"
# An optimizer without remainders does not ask dcp for them. It learns that the checkpoint has some
# from a setting that it does ask for, which is then stored as (this, the setting's value).
_HAS_REMAINDERS = "weight_bits=24"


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
    return {k: v for k, v in group.items() if k not in (*_IN_FORMAT_1, *LATER, ODD_SHAPES)}


def hide(optimizer: StatefulOptimizer, state_dict: StateDict) -> None:
    # Those classes have exactly the settings of torch's class of the same name.
    for_dcp, has_twin = wrappers.is_inside_dcp(), "foreach" in optimizer.defaults
    for live, group in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        if group.get("state_bits") == 4 and (shapes := _odd_shapes(live["params"])):
            group[ODD_SHAPES] = shapes
        if for_dcp:
            names = [*LATER, *(_IN_FORMAT_1 if has_twin and group["state_bits"] == 32 else ())]
            group.update({name: _Hidden() for name in names if name in group})
            if live["weight_bits"] == 24 and _has_remainders(state_dict, group):
                messenger = "foreach" if has_twin else "state_bits"
                group[messenger] = _HAS_REMAINDERS, group[messenger]
            continue
        for name in (name for name, default in LATER.items() if group.get(name, ()) == default):
            del group[name]


def revealed(op: str, saved: StateDict) -> list[Group]:
    """The saved groups with nothing but the settings that they really have."""

    def is_setting(name: str, value: Any) -> bool:
        return name != ODD_SHAPES and not (name in (*_IN_FORMAT_1, *LATER) and value == {})

    groups = [{k: v for k, v in each.items() if is_setting(k, v)} for each in saved["param_groups"]]
    for group, name in product(groups, ("foreach", "state_bits")):
        value = group.get(name)
        if isinstance(value, tuple) and len(value) == 2 and value[0] == _HAS_REMAINDERS:
            if not _has_remainders(saved, group):
                raise ValueError(
                    f"{op}: the checkpoint has 24-bit weights, whose last 8 bits were not read; "
                    "build the optimizer with weight_bits=24, on a 16-bit model"
                )
            group |= {name: value[1], "weight_bits": 24}
    return groups


def _has_remainders(saved: StateDict, group: Group) -> bool:
    return any(REMAINDER in saved["state"].get(key, ()) for key in group["params"])


def _odd_shapes(parameters: list[torch.Tensor]) -> tuple[tuple[int, tuple[int, ...]], ...]:
    shapes = enumerate(() if is_lazy(each) else tuple(each.shape) for each in parameters)
    return tuple((position, shape) for position, shape in shapes if shape and shape[-1] % 2)
