"""Between a float32 state dict and a 16-bit model whose optimizer keeps 8 more bits a weight."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from pumice import _C
from pumice._engine import shards
from pumice.optim.checkpoint import sharded
from pumice.optim.checkpoint.common import check_tensor
from pumice.optim.state import REMAINDER, StatefulOptimizer

_NARROW = (torch.bfloat16, torch.float16)


@torch.no_grad()
def export(optimizer: StatefulOptimizer, model: Module) -> dict[str, Any]:
    entries, widened = _entries(optimizer, model), {}
    for tensor in {each for each in entries.values() if isinstance(each, Tensor)}:
        if (remainder := optimizer.state.get(tensor, {}).get(REMAINDER)) is None:
            widened[tensor] = (
                tensor.detach().float() if tensor.dtype in _NARROW else tensor.detach()
            )
            continue
        weight = shards.local(tensor)
        values = torch.empty(weight.shape, dtype=torch.float32, device=weight.device)
        _C.join_weight(optimizer._name, weight, remainder.to(weight.device), values)
        widened[tensor] = _placed_like(tensor, values)
    entries.update({k: widened[each] for k, each in entries.items() if isinstance(each, Tensor)})
    return entries


@torch.no_grad()
def load(optimizer: StatefulOptimizer, model: Module, weights: Mapping[str, Any]) -> None:
    op, entries = optimizer._name, _entries(optimizer, model)
    given = {id(entries[name]): each for name, each in weights.items() if name in entries}
    missing = [name for name, each in entries.items() if id(each) not in given]
    unexpected = [name for name in weights if name not in entries]
    if missing or unexpected:
        raise ValueError(
            f"{op}: expected the keys of the model's state dict, but the weights lack {missing} "
            f"and also have {unexpected}"
        )
    for name, value in weights.items():
        if isinstance(own := entries[name], Tensor):
            check_tensor(op, name, value, own.shape, None if own.is_floating_point() else own.dtype)
    if not any(group["weight_bits"] == 24 for group in optimizer.param_groups):
        raise ValueError(
            f"{op}: load_float32_weights needs weight_bits=24; without it, call the model's "
            "load_state_dict"
        )

    # Every parameter gets its state, since torch.distributed.checkpoint fills only what is there.
    for group in optimizer.param_groups:
        for parameter in (each for each in group["params"] if each.requires_grad):
            optimizer._convert(group, parameter, optimizer.state.get(parameter, {}))
    for own in filter(shards.is_distributed, entries.values()):
        given[id(own)] = _placed_like(own, sharded.own_part(op, own, given[id(own)]))
    model.load_state_dict({name: given[id(each)] for name, each in entries.items()})
    for parameter, state in optimizer.state.items():
        if REMAINDER in state and id(parameter) in given:
            weight = shards.local(parameter)
            values = shards.local(given[id(parameter)]).to(weight.device, torch.float32)
            _C.split_weight(op, weight, state[REMAINDER], values.contiguous())


def _entries(optimizer: StatefulOptimizer, model: Module) -> dict[str, Any]:
    """The model's state dict, with the parameters themselves."""
    entries = model.state_dict(keep_vars=True)
    if {id(each) for each in entries.values()}.isdisjoint(map(id, optimizer._parameters())):
        raise ValueError(f"{optimizer._name}: the model has none of this optimizer's parameters")
    return entries


def _placed_like(tensor: Tensor, values: Tensor) -> Tensor:
    """From this rank's elements."""
    if not shards.is_distributed(tensor):
        return values
    return sharded.spread(tensor, values, tensor.shape)
