"""Keeps the state dicts that a program holds as current as torch's are.

Most of a state dict is the optimizer's own memory. Where shards cut blocks, its scales and its
record are copies, so these are made again after each step for as long as any rank holds them.
"""

from collections.abc import Callable, Mapping
from itertools import compress
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.optim.optimizer import StateDict

from pumice._engine import formats, rules, shards
from pumice._engine.exchange import Exchange
from pumice._engine.formats import State
from pumice.optim.base import Group
from pumice.optim.checkpoint import common, sharded
from pumice.optim.checkpoint.common import VERSION_KEY
from pumice.optim.state import StatefulOptimizer

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class KeptDicts:
    def __init__(self) -> None:
        # The parameters whose shards cut blocks, while a state dict may still have copies.
        self._cut: list[DTensor] = []
        # Their codes and scales. All state dicts get the same ones.
        self._copies: WeakValueDictionary[object, DTensor] = WeakValueDictionary()
        # The groups of the last state dict, and of earlier ones that may have those copies.
        self._groups: list[list[Group]] = []
        # Each coded parameter's step count and its version, which `dcp.load` would raise.
        self._counts: dict[Tensor, tuple[Tensor, int]] = {}

    def publish(self, optimizer: StatefulOptimizer, state_dict: StateDict) -> None:
        """Rewrites the state of DTensor parameters. If shards cut blocks, every rank must call."""
        moments = rules.possible_moments(optimizer._RULE)
        states: dict[Tensor, State] = {}
        self._cut = []
        self._groups = [*(self._groups if self._copies else ()), list(state_dict["param_groups"])]
        for _, parameter, key, state in common.saved_states(optimizer, state_dict):
            coded, step = formats.coded_in(moments, state), state.get("step")
            is_new = self._counts.get(parameter, (None,))[0] is not step
            if coded and is_new and isinstance(step, Tensor) and not step.is_inference():
                self._counts[parameter] = step, step._version
            if shards.is_distributed(parameter):
                is_cut = sharded.cuts_blocks(optimizer._name, parameter, coded)
                self._cut += [parameter] * is_cut
                states[parameter] = sharded.spread_like(parameter, state, () if is_cut else coded)
                state_dict["state"][key] = states[parameter]
        for parameter, tensors in self._copy(optimizer).items() if self._cut else ():
            states[parameter].update(tensors)

    def follow(self, optimizer: StatefulOptimizer) -> None:
        """After the state has changed. Every rank must call."""
        if not self._cut:
            return
        exchange = Exchange([shards.shard_of(optimizer._name, each) for each in self._cut])
        is_held = torch.full((len(self._cut),), len(self._copies), device="cpu")
        self._cut = list(compress(self._cut, exchange.over_shards(is_held).tolist()))
        if self._cut:
            self._copy(optimizer)
        else:
            self._groups = []

    def _copy(self, optimizer: StatefulOptimizer) -> dict[Tensor, dict[str, "DTensor"]]:
        moments = rules.possible_moments(optimizer._RULE)
        states = ((each, optimizer.state.get(each, {})) for each in self._cut)
        cut = [(each, coded, s) for each, s in states if (coded := formats.coded_in(moments, s))]
        copies: dict[Tensor, dict[str, DTensor]] = {}
        records: dict[Tensor, sharded.Record] = {}
        for (parameter, coded, _), (tensors, record) in zip(
            cut, sharded.joined(optimizer._name, cut), strict=True
        ):
            for key, new in tensors.items():
                tensors[key] = self._copies.setdefault((id(parameter), coded, key), new)
                shards.replace_local(tensors[key], shards.local(new))
            copies[parameter], records[parameter] = tensors, record
        self._set_versions(optimizer, records)
        return copies

    def _set_versions(
        self, optimizer: StatefulOptimizer, records: Mapping[Tensor, sharded.Record]
    ) -> None:
        for index, group in enumerate(optimizer.param_groups):
            own = {at: records[each] for at, each in enumerate(group["params"]) if each in records}
            version = sharded.version_with(own)
            for kept in (each for groups in self._groups for each in groups[index : index + 1]):
                # Where the version is hidden, it stays so.
                if kept.get(VERSION_KEY):
                    kept[VERSION_KEY] = version

    def read(
        self,
        optimizer: StatefulOptimizer,
        saved: StateDict,
        read: Callable[[StateDict], common.Converted],
    ) -> common.Converted:
        """What `read` gives. If `saved` is a state dict that was filled, it stays the state."""
        groups, states = read(saved)
        coded = {each: optimizer.state.get(each, {}) for each in self._counts}
        given = {each: state for _, each, _, state in common.saved_states(optimizer, saved)}
        is_filled = all(
            given.get(each, {}).get("step") is live.get("step")
            and _outline(live) == _outline(states.get(each, {}))
            for each, live in coded.items()
        )
        # Converted codes must not appear under a version 1 that is out of reach, as when flattened.
        is_old = any(common.version_of(each) == 1 for each in saved["param_groups"])
        if not (coded and is_filled and (not is_old or 1 in self._versions())):
            self._copies, self._groups, self._counts = WeakValueDictionary(), [], {}
            return groups, states
        for parameter, live in coded.items():
            for key, new in states.get(parameter, {}).items():
                live[key] = live[key].copy_(new) if type(new) is Tensor else new
            states[parameter] = live
        self._counts = {each: (step, step._version) for each, (step, _) in self._counts.items()}
        self._set_versions(optimizer, {})
        return groups, states

    def _versions(self) -> list[object]:
        return [common.version_of(each) for groups in self._groups for each in groups]

    def check_not_overwritten(self, optimizer: StatefulOptimizer) -> None:
        """`dcp.load` writes through a state dict into the state, before anything can convert it."""
        for parameter, (step, version) in self._counts.items():
            if step._version == version:
                continue
            state = optimizer.state.get(parameter, {})
            coded = formats.coded_in(rules.possible_moments(optimizer._RULE), state)
            is_intact = all(each.are_intact(state[each.scales_key]) for each in coded)
            is_plain = not self._cut and 1 not in self._versions()
            if state.get("step") is step and step != 0 and not (is_intact and is_plain):
                raise RuntimeError(
                    f"{optimizer._name}: a checkpoint was read into the optimizer's state dict, "
                    "but its codes may need converting; pass that to set_state_dict or "
                    "load_state_dict"
                )
            self._counts[parameter] = step, step._version


def _outline(state: State) -> dict[str, object]:
    return {k: (v.dtype, v.shape) if isinstance(v, Tensor) else None for k, v in state.items()}
