"""Reads the optimizer checkpoints of every bitsandbytes release, and those of its adapter.

They record no version, rule or block size, so all three are inferred from what they hold.
"""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import StateDict

from pumice._engine.formats import State, block_count
from pumice._engine.slots import HISTORY_LENGTH
from pumice.optim.checkpoint import bitsandbytes_layout as layout
from pumice.optim.checkpoint.bitsandbytes_layout import Family, MomentKeys
from pumice.optim.checkpoint.common import check_magnitudes, check_tensor, saved_states
from pumice.optim.state import step_count

# From 0.49.2 on, a parameter's tensors sit under this key, where FSDP does not try to gather them.
NESTED = "__bnb_optimizer_quant_state__"
# In each group of the adapter's checkpoints: the name of the Family.
RULE_KEY = "pumice_rule"
# In a state with one scale for the tensor: that scale, as it was copied for each block.
_COPIED = "pumice_copied_{}"

_SIGNED_ZERO = 127


def packed(state: State) -> State:
    """A state as 0.50 saves it. That release knows only blocks, so each gets the tensor's scale."""
    outer = {key: value for key, value in state.items() if key not in layout.TENSOR_KEYS}
    tensors = {key: value for key, value in state.items() if key in layout.TENSOR_KEYS}
    for moment in layout.ADAM.moments:
        if (scale := state.get(moment.tensor_scale)) is not None:
            count = block_count(state[moment.values].numel() // scale.numel(), layout.BLOCK_SIZE)
            tensors[moment.block_scales] = scale.repeat_interleave(count, -1)
            outer[_COPIED.format(moment.tensor_scale)] = scale.flatten().tolist()
    return outer | {NESTED: tensors} if tensors else outer


def flattened(state: Mapping[str, Any]) -> State:
    outer = {key: value for key, value in state.items() if key != NESTED}
    return {**outer, **state.get(NESTED, {})}


def _drop_stale_scales(where: str, moment: MomentKeys, state: State) -> None:
    """Undoes `packed`. If 0.50 has stepped the blocks' scales since, they are the true ones."""
    if (copied := state.pop(_COPIED.format(moment.tensor_scale), None)) is None:
        return
    if not isinstance(scales := state.get(moment.block_scales), Tensor):
        raise ValueError(f"{where} lacks {moment.block_scales}")
    is_untouched = bool((scales == torch.as_tensor(copied).to(scales)[:, None]).all())
    for key in (moment.block_scales,) if is_untouched else (moment.tensor_scale, moment.scratch):
        state.pop(key, None)


def check_rule(op: str, family: Family, own: list[dict[str, Any]], saved: StateDict) -> None:
    """`own` has the loading optimizer's settings for each group, under torch's names."""
    for settings, group in zip(own, saved["param_groups"], strict=True):
        betas = group.get("betas")
        if not isinstance(betas, tuple | list) or len(betas) < 2 or "eps" not in group:
            raise ValueError(
                f"{op}: expected a bitsandbytes checkpoint, whose groups have betas and eps, "
                f"got a group with {sorted(group)}"
            )
        states = [flattened(saved["state"].get(key, {})) for key in group["params"]]
        if states and any(states) and not any("state1" in state for state in states):
            keys = sorted(set().union(*states))
            raise ValueError(f"{op}: expected a bitsandbytes checkpoint, got state with {keys}")
        possible = _possible_rules(group, states, settings)
        if family.name not in possible:
            raise ValueError(
                f"{op}: expected a checkpoint of {family.name}, got one of {possible[0]} "
                f"(betas {tuple(betas)}, eps {group['eps']})"
            )


def _possible_rules(group: dict[str, Any], states: list[State], own: dict[str, Any]) -> list[str]:
    """The likeliest first. Unlikely ones count if the loading optimizer is as unusual."""
    if RULE_KEY in group:
        return [group[RULE_KEY]]
    betas = group["betas"]
    if len(betas) == 3:
        return [layout.ADEMAMIX.name]
    if "t_alpha" in group or any("state2" in state for state in states):
        return [layout.ADAM.name]
    # Before 0.44, only its state tells Adam from the rest.
    possible = [] if any(states) else [layout.ADAM]
    if group["eps"] == 0:
        if betas[1] != 0:
            possible.append(layout.LION)
        if betas[1] == 0 or own.get("dampening"):
            possible.append(layout.SGD)
    if group["eps"] != 0 or own.get("eps") == 0:
        if betas[0] != 0:
            possible.append(layout.RMSPROP)
        # A scheduler that cycles momentum writes betas[0] for any rule.
        if betas[0] == 0 or "max_momentum" in group:
            possible.append(layout.ADAGRAD)
    return [family.name for family in possible]


def read_states(
    op: str, family: Family, optimizer: Optimizer, saved: StateDict
) -> Iterator[tuple[int, Tensor, Any, State]]:
    """As `saved_states`, but checked, flat, row-major and with the standard tables.

    The tensors may be the checkpoint's own. Keys that a subclass added are passed on.
    """
    for index, parameter, key, stored in saved_states(optimizer, saved):
        where = f"{op}: parameter {key} of the checkpoint"
        state = flattened(stored)
        state["step"] = step_count(where, state.get("step"))
        moments = [*family.moments, *(moment for moment in family.extra if moment.values in state)]
        expected = {layout.NORM_HISTORY, layout.UPDATE_NORM}.union(
            *(moment.keys for moment in moments)
        )
        if unknown := sorted(layout.TENSOR_KEYS.intersection(state) - expected):
            raise ValueError(f"{where} has {unknown}, which belong to another optimizer")
        for name, length in ((layout.NORM_HISTORY, HISTORY_LENGTH), (layout.UPDATE_NORM, 1)):
            if name in state:
                check_tensor(where, name, state[name], (length,))
                state[name] = state[name].float()
        for moment in moments:
            _drop_stale_scales(where, moment, state)
            _check_moment(where, moment, state, _moment_shape(parameter, moment, state))
            if not state[moment.values].is_contiguous():
                order = _element_order(saved, stored, parameter)
                state |= _in_row_major_order(where, moment, state, order)
            state |= _with_standard_table(where, moment, state)
        yield index, parameter, key, state


def _moment_shape(parameter: Tensor, moment: MomentKeys, state: State) -> tuple[int, ...]:
    # GaLore's subclass keeps moments for a projection of the gradient.
    if "projector" in state and isinstance(state.get(moment.values), Tensor):
        return tuple(state[moment.values].shape[len(moment.stack) :])
    return tuple(parameter.shape)


def _check_moment(where: str, moment: MomentKeys, state: State, shape: tuple[int, ...]) -> None:
    """Also widens the moment's floating tensors to float32."""
    if moment.values not in state:
        raise ValueError(f"{where} lacks {moment.values}")
    values = state[moment.values]
    coded = any(key in state for key in moment.keys[1:])
    check_tensor(
        where, moment.values, values, (*moment.stack, *shape), torch.uint8 if coded else None
    )
    if not coded:
        if moment.is_divisor and (values < 0).any():
            raise ValueError(f"{where}: {moment.values} holds negative values")
        state[moment.values] = values.float()
        return

    table = state.get(moment.table)
    if not isinstance(table, Tensor) or table.dim() != 1 or len(table) < 256:
        raise ValueError(f"{where}: expected {moment.table} to be a table of 256 levels")
    if not table.isfinite().all():
        raise ValueError(f"{where}: {moment.table} holds non-finite values")
    # Releases 0.36 to 0.41.0 made one of 524 levels, of which a byte reaches the first 256.
    state[moment.table] = (table if len(table) == 256 else table[:256]).float().contiguous()

    key = moment.scales_key(state)
    scales = state.get(key)
    if key == moment.tensor_scale:
        check_tensor(where, key, scales, (*moment.stack, 1))
    else:
        sizes = (layout.BLOCK_SIZE, layout.OLD_BLOCK_SIZE)
        shapes = [[*moment.stack, block_count(math.prod(shape), size)] for size in sizes]
        found = list(scales.shape) if isinstance(scales, Tensor) else scales
        if found not in shapes:
            raise ValueError(
                f"{where}: expected {key} to have shape {shapes[0]} for blocks of {sizes[0]} or "
                f"{shapes[1]} for blocks of {sizes[1]}, got {found}"
            )
        check_tensor(where, key, scales, tuple(state[key].shape))
    check_magnitudes(where, key, state[key])
    state[key] = state[key].float().contiguous()


def _with_standard_table(where: str, moment: MomentKeys, state: State) -> State:
    """The engine's encoder computes positions in the standard table, and knows no other."""
    size = moment.block_size(state)
    if size is None:
        return {}
    codes, table = state[moment.values], state[moment.table]
    standard = layout.dynamic_table(moment.signed, table.device)
    if not torch.allclose(table, standard, rtol=1e-6, atol=0):
        values = moment.decoded(where, state, codes.device)
        return moment.encoded(where, values.clamp_(min=0) if moment.is_divisor else values, size)
    if moment.is_divisor and moment.signed:
        # bitsandbytes' CPU encoder can round a zero to below zero, which has no square root.
        return {moment.values: codes.clamp(min=_SIGNED_ZERO)}
    return {}


_CPU = "0.50 on a CPU"
_RECENT_CUDA = "0.43.2 or later on a GPU"
_OLD_CUDA = "0.43.1 or earlier"


def _element_order(saved: StateDict, stored: State, parameter: Tensor) -> str:
    """Which release wrote state that is not contiguous. Only a guess is possible."""
    state = flattened(stored)
    if NESTED in stored:
        return _RECENT_CUDA if parameter.is_cuda or state["state1"].is_cuda else _CPU
    if "state2" in state:
        return _RECENT_CUDA if "t_alpha" in saved["param_groups"][0] else _OLD_CUDA
    has_old_blocks = any(
        layout.SGD.moments[0].block_size(each) == layout.OLD_BLOCK_SIZE
        for each in saved["state"].values()
        if "state1" in each and "absmax1" in each
    )
    return _OLD_CUDA if has_old_blocks else _RECENT_CUDA


def _in_row_major_order(where: str, moment: MomentKeys, state: State, order: str) -> State:
    """bitsandbytes gives state its parameter's strides, which its CUDA kernels then ignore."""
    warnings.warn(
        "A bitsandbytes checkpoint has state that is not contiguous, and does not record the "
        f"order of its elements. It is read as bitsandbytes {order} would have written it.",
        stacklevel=2,
    )
    values = state[moment.values]
    if order == _CPU or moment.stack:
        return {moment.values: values.contiguous()}
    axes = sorted(range(values.dim()), key=values.stride, reverse=True)
    as_stored = values.permute(axes).contiguous()
    if order == _RECENT_CUDA:
        # The parameter was made contiguous just after its state was allocated.
        return {moment.values: as_stored.view(values.shape)}
    # Each element is in its place, but blocks follow the order in memory.
    floats = moment.decoded(where, state | {moment.values: as_stored}, values.device)
    restored = floats.permute([axes.index(axis) for axis in range(values.dim())])
    return moment.encoded(where, restored, moment.block_size(state))
