"""transformers' attention layers, which look up their attention and rotation as global names.

The layer gets a copy of its forward in which those names are ours. Its config is not changed, so
its masks are made as before, and `set_attn_implementation` still takes effect.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pumice._swap import Change, Forward, original_class
from pumice.nn import functional
from pumice.nn._prepare._conditions import loaded
from pumice.nn._prepare._rebind import Shadow, dependencies, globals_used, rebind
from pumice.nn._prepare._rotary import fused_rotation, takes_angles
from pumice.nn._prepare._routes import run_routed

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"


@dataclass(frozen=True)
class Attention(Change):
    attends: bool
    rotates: bool
    version: int  # a library that has been patched since an earlier `prepare` needs a new copy

    def members(self, original: Any, forward: Forward) -> dict[str, Any]:
        rebound = rebind(forward, _replacements(forward))
        return {} if rebound is None else {"forward": rebound}


def recognize_attention(module: torch.nn.Module) -> Attention | None:
    forward = original_class(module).forward
    names = _replacements(forward).keys()
    if not names or rebind(forward, {}) is None:
        return None
    version = hash(tuple(id(value) for _, value in dependencies(forward)))
    return Attention(_INTERFACE in names, bool(names - {_INTERFACE}), version)


def has_other_rotation(module: torch.nn.Module) -> bool:
    used = globals_used(original_class(module).forward).values()
    return any(takes_angles(each) and fused_rotation(each) is None for each in used)


def _replacements(forward: Forward) -> dict[str, Any]:
    used = globals_used(forward)
    found = {name: fused_rotation(each) for name, each in used.items() if takes_angles(each)}
    sdpa = loaded("transformers.integrations.sdpa_attention", "sdpa_attention_forward")
    interface = {_INTERFACE: _Interface(used[_INTERFACE], sdpa)} if _INTERFACE in used else {}
    return {name: each for name, each in found.items() if each is not None} | interface


class _Interface(Shadow):
    """transformers' table of attention functions, with ours for `sdpa` and the eager one."""

    def __init__(self, table: Any, sdpa: Forward | None) -> None:
        super().__init__(table, _sdpa=sdpa, _ours=sdpa and _with_our_kernel(sdpa))

    def __getitem__(self, name: str) -> Any:
        found = self._target[name]
        return self._ours if found is self._sdpa else found

    def __contains__(self, name: str) -> bool:
        return name in self._target

    def get_interface(self, name: str, eager: Forward) -> Any:
        found = self._target.get_interface(name, eager)
        if found is eager:
            return functools.partial(run_routed, eager)
        return self._ours if found is self._sdpa else found


@functools.cache
def _with_our_kernel(sdpa: Forward) -> Forward:
    takes_groups = globals_used(sdpa).get("use_gqa_in_sdpa")

    def use_gqa(mask: Tensor | None, key: Tensor, *rest: Any) -> Any:
        # With a mask, transformers would repeat the keys and values for every query head.
        return key.is_cpu or (takes_groups is not None and takes_groups(mask, key, *rest))

    def attention(*args: Any, **kwargs: Any) -> Tensor:
        return functional.attention(*args, **kwargs)

    functions = Shadow(torch.nn.functional, scaled_dot_product_attention=attention)
    library = Shadow(torch, nn=Shadow(torch.nn, functional=functions))
    return rebind(sdpa, {"torch": library, "use_gqa_in_sdpa": use_gqa}) or sdpa
