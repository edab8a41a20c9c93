"""Reads and writes the native optimizers' checkpoints. docs/checkpoints.md gives the format."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from pumice.optim import _shards
from pumice.optim._clipping import HISTORY_LENGTH
from pumice.optim._moments import Moment, block_count, is_coded

if TYPE_CHECKING:
    from pumice.optim._base import Group, NativeOptimizer, State

FORMAT_VERSION = 1
# It sits in each parameter group: wrappers that rebuild a state dict drop other top-level keys.
VERSION_KEY = "pumice_format"
# The version of a group with packed scales begins so, and goes on to describe the shards.
SHARDED_VERSION = "1+shards:"
HISTORY = "grad_norm_history"
_OWN_SETTINGS = ("state_bits", "max_grad_norm", "clip_group", "percentile_clipping", VERSION_KEY)
# Settings that tell rules apart. LARS's state looks like SGD's, and LAMB's like Adam's.
_TORCH_MARKS = frozenset({"amsgrad", "nesterov", "centered", "lr_decay"})
_RULE_MARKS = _TORCH_MARKS | {"bias_correction", "trust_coefficient", "exp_avg_format"}

Converted = tuple[list[dict[str, Any]], dict[Tensor, dict[str, Any]]]


def publish_groups(optimizer: Optimizer, state_dict: StateDict) -> None:
    for group in state_dict["param_groups"]:
        group.update({name: _without_numpy(value) for name, value in group.items()})
        group[VERSION_KEY] = FORMAT_VERSION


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
        version = group.get(VERSION_KEY, FORMAT_VERSION)
        if version != FORMAT_VERSION and not str(version).startswith(SHARDED_VERSION):
            raise ValueError(
                f"{op}: the checkpoint has format version {version!r:.20}, but this Pumice "
                f"reads version {FORMAT_VERSION}; upgrade Pumice"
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


def step_count(where: str, value: Any) -> int:
    step = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not isinstance(step, int | float) or not 0 <= step < 2**62 or step != int(step):
        raise ValueError(f"{where}: expected step to be a count, got {value!r}")
    return int(step)


def convert(optimizer: "NativeOptimizer", saved: StateDict) -> Converted:
    from pumice.optim import _bitsandbytes_import, _sharded_checkpoint  # They build on this module.

    op = optimizer._name
    check_outline(op, optimizer, saved)
    saved_groups, states = _bitsandbytes_import.translated(optimizer, saved)
    groups = []
    for group, saved_group in zip(optimizer.param_groups, saved_groups, strict=True):
        _check_rule(op, group, saved_group)
        # As in torch, the checkpoint's settings win. Those that it lacks stay as they are.
        merged = {key: group[key] for key in optimizer.defaults if key in group} | saved_group
        merged[VERSION_KEY] = FORMAT_VERSION
        optimizer._check_group(merged)
        groups.append(merged)
    optimizer._check_clip_groups(groups)
    packings = _sharded_checkpoint.packings_in(op, saved)
    converted = {}
    for index, parameter, key, state in states:
        where = f"{op}: parameter {key} of the checkpoint"
        moments = optimizer._possible_moments(groups[index])
        own = _sharded_checkpoint.localized(where, moments, parameter, state, packings.get(key))
        converted[parameter] = _convert_state(optimizer, groups[index], parameter, where, own)
    return groups, converted


def _check_rule(op: str, group: "Group", saved: "Group") -> None:
    """Other libraries' settings say too little, so only their state is checked."""
    if VERSION_KEY not in saved and _TORCH_MARKS.isdisjoint(saved):
        return
    if differing := sorted(name for name in _RULE_MARKS if (name in group) != (name in saved)):
        raise ValueError(
            f"{op}: the checkpoint belongs to another optimizer; only one of the two has "
            f"the settings {differing}"
        )


def _convert_state(
    optimizer: "NativeOptimizer",
    group: "Group",
    parameter: Tensor,
    where: str,
    saved: dict[str, Any],
) -> "State":
    coded = is_coded(parameter, group["state_bits"])
    parameter = _shards.local(parameter)
    moments = optimizer._possible_moments(group)
    known = {"step", HISTORY}.union(*(moment.keys for moment in moments))
    if unknown := [name for name in saved if name not in known]:
        raise ValueError(f"{where} has {unknown}, which belong to another optimizer")
    for moment in moments:
        _check_moment(where, moment, parameter, saved)
    saved = optimizer._from_torch(group, saved)

    step = step_count(where, saved.get("step", None if optimizer._NEEDS_STEP else 1))
    state = {"step": torch.full((), step, dtype=torch.int64, device=parameter.device)}
    for moment in moments:
        if moment.is_in(saved):
            state |= moment.stored(where, parameter, saved, coded)
    # A moment that a setting switches on is made at the next step. The others must be there.
    switched = ("momentum_buffer", "max_exp_avg_sq")
    for moment in optimizer._active_moments(group):
        if not moment.is_in(state) and moment.name not in switched:
            raise ValueError(f"{where} lacks {moment.name}")
    if HISTORY in saved:
        check_tensor(where, HISTORY, saved[HISTORY], (HISTORY_LENGTH,))
        _check_magnitudes(where, HISTORY, saved[HISTORY])
        state[HISTORY] = saved[HISTORY].to(parameter.device, torch.float32, copy=True)
    return state


def _check_moment(where: str, moment: Moment, parameter: Tensor, saved: dict[str, Any]) -> None:
    if moment.name in saved:
        values = saved[moment.name]
        check_tensor(where, moment.name, values, parameter.shape)
        if not moment.signed and (values < 0).any():
            raise ValueError(f"{where}: {moment.name} holds negative values")
    if moment.codes_key in saved or moment.scales_key in saved:
        check_coded(where, moment, parameter.shape, saved)
        check_scales(where, moment.scales_key, saved[moment.scales_key])


def check_coded(where: str, moment: Moment, shape: torch.Size, saved: Mapping[str, Any]) -> None:
    check_tensor(where, moment.codes_key, saved.get(moment.codes_key), shape, moment.code_dtype)
    blocks = (block_count(shape.numel()),)
    check_tensor(where, moment.scales_key, saved.get(moment.scales_key), blocks, torch.float32)
    if moment.name in saved:
        # set_state_dict lays a full checkpoint over the optimizer's own, so one of them is stale.
        raise ValueError(
            f"{where} has both {moment.name} and {moment.codes_key}; to load state of other "
            "state_bits, pass it to load_state_dict directly"
        )


def check_scales(where: str, name: str, scales: Tensor) -> None:
    if scales.signbit().all() and scales.any():
        raise ValueError(
            f"{where}: {name} holds negative values, as a sharded run writes them, but its "
            f"group's {VERSION_KEY} has lost the record of the shards"
        )
    _check_magnitudes(where, name, scales)


def _check_magnitudes(where: str, name: str, values: Tensor) -> None:
    if not (values.isfinite() & (values >= 0)).all():
        raise ValueError(f"{where}: {name} holds negative or non-finite values")


@torch.no_grad()
def export(optimizer: "NativeOptimizer") -> StateDict:
    from pumice.optim._sharded_checkpoint import spread_like  # It builds on this module.

    own = Optimizer.state_dict(optimizer)
    groups = [
        {key: value for key, value in group.items() if key not in _OWN_SETTINGS}
        for group in own["param_groups"]
    ]
    states = {}
    for index, parameter, key, state in saved_states(optimizer, own):
        if state["step"] == 0:
            # Every step was skipped. torch's SGD would dampen its first one, given a buffer.
            continue
        weight = _shards.local(parameter)
        outline = torch.empty_strided(weight.shape, weight.stride(), device="meta")
        plain = {"step": state["step"].to("cpu", torch.float32)}
        for moment in optimizer._possible_moments(optimizer.param_groups[index]):
            if moment.is_in(state):
                values = moment.values(optimizer._name, state)
                # torch's fused kernels take the parameter's strides for its moments' too.
                laid_out = torch.empty_like(outline, dtype=torch.float32, device=values.device)
                plain[moment.name] = laid_out.copy_(values)
        plain = optimizer._to_torch(groups[index], plain)
        states[key] = spread_like(parameter, plain) if _shards.is_distributed(parameter) else plain
    return {"state": states, "param_groups": groups}
