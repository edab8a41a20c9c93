"""What all the readers and writers share: the outline of a state dict, and checks of its parts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from pumice._engine.formats import State
from pumice.optim.base import Group

FORMAT_VERSION = 2
# The adapters store their originals' layouts, which have not changed.
ADAPTER_VERSION = 1
# It sits in each parameter group: wrappers that rebuild a state dict drop other top-level keys.
VERSION_KEY = "pumice_format"

Converted = tuple[list[Group], dict[Tensor, State]]


def version_of(group: Group) -> Any:
    """Either format's version may go on to describe shards. None if it is absent or hidden."""
    version = group.get(VERSION_KEY)
    if version == {}:
        return None
    if isinstance(version, bytes):
        return int.from_bytes(version[:8], "little")
    return 1 if str(version).startswith("1+shards:") else version


def publish_groups(_: Optimizer, state_dict: StateDict, version: int = ADAPTER_VERSION) -> None:
    for group in state_dict["param_groups"]:
        group.update({name: _without_numpy(value) for name, value in group.items()})
        group[VERSION_KEY] = version


def _without_numpy(value: Any) -> Any:
    """A schedule that calls NumPy leaves its numbers, which `weights_only` would not load."""
    if type(value) in (list, tuple):
        return type(value)(map(_without_numpy, value))
    return value.tolist() if type(value).__module__ == "numpy" else value


def load_with(
    optimizer: Optimizer, state_dict: StateDict, read: Callable[[StateDict], Converted]
) -> None:
    """torch's load_state_dict with its hooks, but not its cast of state to the weights' dtype.

    `read` checks the checkpoint and returns its groups and each parameter's state.
    """
    states: dict[Tensor, dict[str, Any]] = {}

    def take_state(_: Optimizer, saved: StateDict) -> StateDict:
        with torch.no_grad():
            groups, converted = read(saved)
        states.update(converted)
        return {"state": {}, "param_groups": groups}

    with (
        optimizer.register_load_state_dict_pre_hook(take_state),
        optimizer.register_load_state_dict_post_hook(
            lambda _: optimizer.state.update(states), prepend=True
        ),
    ):
        Optimizer.load_state_dict(optimizer, state_dict)


def check_outline(op: str, optimizer: Optimizer, saved: StateDict) -> None:
    """Checks the version, and that the checkpoint has the optimizer's groups and parameters."""
    if not isinstance(saved.get("state"), Mapping) or "param_groups" not in saved:
        raise ValueError(
            f"{op}: expected a checkpoint with 'state' and 'param_groups', got keys {list(saved)}"
        )
    groups = saved["param_groups"]
    if not isinstance(groups, list | tuple) or not all(
        isinstance(group, Mapping) and isinstance(group.get("params"), list | tuple)
        for group in groups
    ):
        raise ValueError(f"{op}: expected param_groups to be a list of dicts that list 'params'")
    for key, state in saved["state"].items():
        if not isinstance(state, Mapping):
            raise ValueError(
                f"{op}: expected parameter {key} of the checkpoint to have a dict of state, "
                f"got {type(state).__name__}"
            )
    for group in groups:
        if (version := version_of(group)) not in (None, 1, FORMAT_VERSION):
            raise ValueError(
                f"{op}: the checkpoint has format version {version!r:.20}, but this Pumice "
                f"reads up to version {FORMAT_VERSION}; upgrade Pumice"
            )
    ours = [len(group["params"]) for group in optimizer.param_groups]
    theirs = [len(group["params"]) for group in groups]
    if ours != theirs:
        raise ValueError(
            f"{op}: expected a checkpoint whose groups have {ours} parameters, got {theirs}"
        )
    known = {key for group in groups for key in group["params"]}
    if strays := [key for key in saved["state"] if key not in known]:
        raise ValueError(f"{op}: the checkpoint has state for unlisted parameters {strays}")


def merged_groups(optimizer: Optimizer, saved: Sequence[Group], *more: str) -> list[Group]:
    """As in torch, the checkpoint's settings win. Defaults, and `more`, that it lacks stay."""
    kept = (*optimizer.defaults, *more)
    return [
        {k: own[k] for k in kept if k in own} | {k: v for k, v in new.items() if k != VERSION_KEY}
        for own, new in zip(optimizer.param_groups, saved, strict=True)
    ]


def saved_states(
    optimizer: Optimizer, saved: StateDict
) -> Iterator[tuple[int, Tensor, Any, dict[str, Any]]]:
    """(group index, parameter, its key in the checkpoint, its saved state) for each with state."""
    pairs = zip(optimizer.param_groups, saved["param_groups"], strict=True)
    for index, (group, saved_group) in enumerate(pairs):
        for parameter, key in zip(group["params"], saved_group["params"], strict=True):
            state = {k: v for k, v in saved["state"].get(key, {}).items() if v is not None}
            if state:
                yield index, parameter, key, state


def check_tensor(
    where: str, name: str, value: Any, shape: tuple[int, ...], dtype: torch.dtype | None = None
) -> None:
    """Without a `dtype`, any floating one will do."""
    if not isinstance(value, Tensor):
        raise ValueError(f"{where}: expected {name} to be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_meta:
        raise ValueError(
            f"{where}: expected {name} to be a dense tensor with values, "
            f"got layout {value.layout} on {value.device}"
        )
    if value.shape != shape:
        raise ValueError(
            f"{where}: expected {name} to have shape {list(shape)}, got {list(value.shape)}"
        )
    if not (value.dtype == dtype if dtype else value.is_floating_point()):
        raise ValueError(f"{where}: expected {name} to be {dtype or 'floating'}, got {value.dtype}")


def check_magnitudes(where: str, name: str, values: Tensor) -> None:
    if not (values.isfinite() & (values >= 0)).all():
        raise ValueError(f"{where}: {name} holds negative or non-finite values")


def is_shareable(state: Mapping[str, Tensor], taken: set[int]) -> bool:
    """Whether an optimizer can step these tensors of a checkpoint in place, as torch's do.

    `taken` has the addresses of those that it shares already, and gains these.
    """
    addresses = [each.data_ptr() for each in state.values() if each.numel()]
    before = len(taken)
    taken.update(addresses)
    is_plain = not any(each.is_inference() or each.requires_grad for each in state.values())
    return is_plain and len(taken) == before + len(addresses)
