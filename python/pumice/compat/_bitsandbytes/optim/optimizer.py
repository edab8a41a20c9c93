"""The base classes. All of a step's parameters go to the engine together."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from pumice import _C
from pumice._engine import Clipping
from pumice._engine.formats import State
from pumice.compat._bitsandbytes.optim import _settings, _storage
from pumice.compat._bitsandbytes.optim._arguments import in_either_order
from pumice.compat._bitsandbytes.optim._manager import Config, GlobalOptimManager, Position
from pumice.optim.base import EngineOptimizer, Group
from pumice.optim.checkpoint import bitsandbytes_layout as layout
from pumice.optim.checkpoint import bitsandbytes_reader as reader
from pumice.optim.checkpoint import common

__all__ = ["GlobalOptimManager", "MockArgs", "Optimizer1State", "Optimizer2State", "Optimizer8bit"]

Place = tuple[Group, Tensor, int, int]


class MockArgs:
    def __init__(self, initial_data: Mapping[str, Any]) -> None:
        vars(self).update(initial_data)


class Optimizer8bit(EngineOptimizer):
    # What the 8bit, 32bit and Paged forms of a class fix.
    _BITS: ClassVar[int | None] = None
    _PAGED: ClassVar[bool] = False

    initialized = False
    non_castable_tensor_keys = layout.TENSOR_KEYS

    def _set_up(self, optimizer_name: str, arguments: Mapping[str, Any], **implied: Any) -> None:
        """A constructor's body. `arguments` is its `locals()`."""
        given = {**arguments, **implied}
        if optimizer_name not in _settings.FAMILIES:
            raise ValueError(
                f"{self._name}: expected optimizer_name to be one of {list(_settings.FAMILIES)}, "
                f"got {optimizer_name!r}"
            )
        storage = {key: given.get(key, value) for key, value in _settings.STORAGE_DEFAULTS.items()}
        if self._BITS is not None:
            # Some 8bit classes have a dummy argument, whose default is 32.
            if given.get("optim_bits", self._BITS) not in (self._BITS, 32):
                raise ValueError(
                    f"{self._name}: expected optim_bits to be {self._BITS}, "
                    f"got {given['optim_bits']!r}"
                )
            storage["optim_bits"] = self._BITS
        self.optimizer_name = optimizer_name
        self.is_paged = self._PAGED or bool(given.get("is_paged"))
        self.args: Any = MockArgs(storage) if given.get("args") is None else given["args"]
        self._storage = storage
        # The overrides of the optimizer that this one is a copy of.
        self._inherited: dict[Position, Config] = {}

        if isinstance(given["betas"], str):
            given["betas"] = [float(beta) for beta in given["betas"].strip("()[] ").split(",")]
        defaults = {key: given[key] for key in ("lr", "betas", "eps", "weight_decay")}
        defaults |= {key: given.get(key, value) for key, value in self._family.settings.items()}
        self._check_group(defaults)
        torch.optim.Optimizer.__init__(self, given["params"], defaults)

    @property
    def mng(self) -> GlobalOptimManager:
        return GlobalOptimManager.get_instance()

    def _update(self) -> None:
        places = [place for place in self._places() if place[1].grad is not None]
        if not (self._is_replaced("init_state") or self._is_replaced("update_step")):
            self._update_places(places)
        else:
            for place in places:
                if not self.state[place[1]]:
                    self.init_state(*place)
                self.update_step(*place)
        self.initialized = True

    def state_dict(self) -> StateDict:
        with self.register_state_dict_post_hook(lambda _, saved: self._pack(saved), prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: StateDict, move_to_device: bool = True) -> None:
        """Loads a checkpoint of any release of bitsandbytes or of Pumice, or changes nothing."""
        common.load_with(self, state_dict, lambda saved: self._unpack(saved, move_to_device))

    def __getstate__(self) -> dict[str, Any]:
        lookup = self.mng._lookup()
        inherited = {
            (gindex, pindex): overrides
            for _, parameter, gindex, pindex in self._places()
            if (overrides := self._overrides(lookup, parameter, gindex, pindex))
        }
        own = {key: vars(self)[key] for key in ("optimizer_name", "is_paged", "args", "_storage")}
        return super().__getstate__() | own | {"_inherited": inherited}

    # Subclasses that write their own step, such as GaLore's, call or replace these.

    def get_config(self, gindex: int, pindex: int, group: Group) -> Config:
        parameter = group["params"][pindex]
        return self._config(group, self._overrides(self.mng._lookup(), parameter, gindex, pindex))

    @torch.no_grad()
    def init_state(self, group: Group, p: Tensor, gindex: int, pindex: int) -> None:
        overrides = self._settings_beyond_group(self.mng._lookup(), (group, p, gindex, pindex))
        self.state[p].update(self._storage_for(group, overrides, p.device).completed(p, {}))

    def update_step(self, group: Group, p: Tensor, gindex: int, pindex: int) -> None:
        self._update_places([(group, p, gindex, pindex)])

    def get_state_buffer(self, p: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(p.shape, dtype=dtype, device=p.device)

    @property
    def name2qmap(self) -> dict[str, Tensor]:
        cpu = torch.device("cpu")
        tables = {"dynamic": True, "udynamic": False}
        return {name: layout.dynamic_table(signed, cpu).clone() for name, signed in tables.items()}

    def fill_qmap(self) -> None:
        """Nothing to do: `name2qmap` is always full."""

    def check_overrides(self) -> None:
        """Nothing to do: each update looks its overrides up."""

    def to_gpu(self) -> None:
        """Nothing to do: each update moves state to its parameter's device."""

    def prefetch_state(self, p: Tensor) -> None:
        """Nothing to do: the kernel reads paged state where it lies."""

    @property
    def _family(self) -> layout.Family:
        return _settings.FAMILIES[self.optimizer_name]

    def _is_replaced(self, hook: str) -> bool:
        return hook in vars(self) or getattr(type(self), hook) is not getattr(Optimizer8bit, hook)

    def _settings_beyond_group(
        self, lookup: Callable[[Tensor, Position], Config], place: Place
    ) -> Config:
        """The overrides, or whatever a replaced `get_config` changes."""
        group, parameter, gindex, pindex = place
        if not self._is_replaced("get_config"):
            return self._overrides(lookup, parameter, gindex, pindex)
        plain, config = self._config(group, {}), self.get_config(gindex, pindex, group)
        return {key: value for key, value in config.items() if value is not plain.get(key)}

    def _places(self) -> Iterable[Place]:
        for gindex, group in enumerate(self.param_groups):
            for pindex, parameter in enumerate(group["params"]):
                yield group, parameter, gindex, pindex

    def _overrides(
        self, lookup: Callable[[Tensor, Position], Config], p: Tensor, gindex: int, pindex: int
    ) -> Config:
        return self._inherited.get((gindex, pindex), {}) | lookup(p, (gindex, pindex))

    def _config(self, group: Group, overrides: Config) -> Config:
        storage = {key: getattr(self.args, key, value) for key, value in self._storage.items()}
        hidden = ("params", *self._family.betas) if "betas" in overrides else ("params",)
        settings = {key: value for key, value in group.items() if key not in hidden}
        return {**self._family.settings, **storage, **settings, **overrides}

    def _check_group(self, group: Group) -> None:
        super()._check_group(self._config(group, {}))

    def _options(self, group: Config, lr: Any) -> _C.StepOptions:
        return _settings.step_options(self._name, self._family, group, lr)

    def _clipping(self, group: Config) -> Clipping:
        _settings.check_storage(self._name, group)
        return Clipping(percentile=int(group["percentile_clipping"]))

    def _storage_for(
        self, group: Group, overrides: Config, device: torch.device
    ) -> _storage.Storage:
        config = self._config(group, overrides)
        batch = self._new_batch(config, device)
        return _storage.Storage(self._name, batch, self._family, config, overrides, self.is_paged)

    @torch.no_grad()
    def _update_places(self, places: list[Place]) -> None:
        lookup = self.mng._lookup()
        storages: dict[tuple[Any, ...], _storage.Storage] = {}
        # They are keyed by the values' addresses, which must not be used again meanwhile.
        held = []
        # New state joins the optimizer, and steps are counted, only once the step is taken.
        states: dict[Tensor, State] = {}
        for group, parameter, gindex, pindex in places:
            gradient = self._plain_gradient(parameter)
            if gradient is None:
                raise ValueError(f"{self._name}: expected a parameter with a gradient")
            overrides = self._settings_beyond_group(lookup, (group, parameter, gindex, pindex))
            held.append(overrides)
            key = (gindex, parameter.device, *overrides, *map(id, overrides.values()))
            if key not in storages:
                storages[key] = self._storage_for(group, overrides, parameter.device)
            state = states.get(parameter) or self.state.get(parameter, {})
            state = states[parameter] = storages[key].completed(parameter, state)
            storages[key].add(parameter, gradient, (gindex << 32) + pindex, state)

        controls = self._run([each.batch for each in storages.values()])
        for device in {each.batch.device for each in storages.values() if each.uses_host_memory}:
            # Nothing else would keep the host from reading or freeing paged state too early.
            torch.cuda.current_stream(device).synchronize()
        if not controls.skipped:
            for state in states.values():
                state["step"] += 1
            self._commit(states)

    def _pack(self, saved: StateDict) -> None:
        common.publish_groups(self, saved)
        for group in saved["param_groups"]:
            group[reader.RULE_KEY] = self._family.name
        for key, state in saved["state"].items():
            packed = {k: v for k, v in state.items() if k not in layout.TENSOR_KEYS}
            if tensors := {k: v for k, v in state.items() if k in layout.TENSOR_KEYS}:
                packed[reader.NESTED] = tensors
            saved["state"][key] = packed

    def _unpack(self, saved: StateDict, move_to_device: bool) -> common.Converted:
        op, family = self._name, self._family
        common.check_outline(op, self, saved)
        own = [group | family.named_betas(group) for group in self.param_groups]
        reader.check_rule(op, family, own, saved)
        groups = common.merged_groups(self, saved["param_groups"])
        for group in groups:
            group.pop(reader.RULE_KEY, None)
            self._check_group(group)

        states = {}
        for _, parameter, _, state in reader.read_states(op, family, self, saved):
            paged = move_to_device and _storage.pages(self.is_paged, parameter)
            for key in layout.TENSOR_KEYS.intersection(state):
                device = parameter.device if move_to_device else state[key].device
                # Tables are never written, and so stay shared.
                state[key] = _storage.placed(key, state[key], device, paged, "qmap" not in key)
            states[parameter] = state
        return groups, states


class Optimizer2State(Optimizer8bit):
    """The base of Adam, LAMB and AdEMAMix."""

    @in_either_order
    def __init__(
        self,
        optimizer_name: str,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, ...] | str = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool | None = None,
        max_unorm: float = 0.0,
        skip_zeros: bool = False,
        is_paged: bool = False,
        alpha: float = 0.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
    ) -> None:
        self._set_up(optimizer_name, locals())


class Optimizer1State(Optimizer8bit):
    """The base of SGD, LARS, RMSprop, Adagrad and Lion."""

    @in_either_order
    def __init__(
        self,
        optimizer_name: str,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.0),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool | None = None,
        max_unorm: float = 0.0,
        skip_zeros: bool = False,
        is_paged: bool = False,
    ) -> None:
        self._set_up(optimizer_name, locals())
