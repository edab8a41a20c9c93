"""Settings for single parameters, shared by all optimizers of the process."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from torch import Size, Tensor
from torch.nn import Module

from pumice.compat._bitsandbytes.optim import _settings

Config = dict[str, Any]
Position = tuple[int, int]


class GlobalOptimManager:
    """Overrides take effect at the next step, whenever they are given."""

    _instance: ClassVar["GlobalOptimManager | None"] = None

    def __init__(self) -> None:
        raise RuntimeError("GlobalOptimManager: call get_instance(), since there is only one")

    @classmethod
    def get_instance(cls) -> "GlobalOptimManager":
        if cls._instance is None:
            cls._instance = cls.__new__(cls)
            cls._instance.initialize()
        return cls._instance

    def initialize(self) -> None:
        """Forgets every override and registration."""
        self.pid2config: dict[int, Config] = {}
        self.index2config: dict[Position, Config] = {}
        self._registered: set[int] = set()
        self._shapes: dict[Position, Size] = {}
        self._modules: weakref.WeakKeyDictionary[Module, dict[str, Config]]
        self._modules = weakref.WeakKeyDictionary()

    def register_parameters(self, params: Iterable[Tensor] | Iterable[dict[str, Any]]) -> None:
        """Lets overrides reach copies of these tensors, by their position in an optimizer."""
        items: list[Any] = list(params)
        groups = items if items and isinstance(items[0], dict) else [{"params": items}]
        for gindex, group in enumerate(groups):
            # The optimizer needs a generator's tensors too.
            group["params"] = _tensors("register_parameters", group["params"])
            for pindex, parameter in enumerate(group["params"]):
                self.index2config[gindex, pindex] = self._config_of(parameter)
                self._shapes[gindex, pindex] = parameter.shape
                self._registered.add(id(parameter))

    def override_config(
        self,
        parameters: Tensor | Iterable[Tensor],
        key: str | None = None,
        value: Any = None,
        key_value_dict: Mapping[str, Any] | None = None,
    ) -> None:
        op = "override_config"
        if (key is None) == (key_value_dict is None):
            raise ValueError(f"{op}: expected either key and value, or key_value_dict")
        config = _checked(op, {key: value} if key is not None else key_value_dict or {})
        for parameter in _tensors(op, parameters):
            self._config_of(parameter).update(config)

    def register_module_override(
        self, module: Module, param_name: str, config: Mapping[str, Any]
    ) -> None:
        """Applies to whichever tensor is the module's `param_name` at each step."""
        op = "register_module_override"
        if not hasattr(module, param_name):
            raise ValueError(f"{op}: {type(module).__name__} has no parameter {param_name!r}")
        config = _checked(op, config)
        self._modules.setdefault(module, {}).setdefault(param_name, {}).update(config)

    def _config_of(self, parameter: Tensor) -> Config:
        if id(parameter) not in self.pid2config:
            # A new tensor may get a dead one's id.
            weakref.finalize(parameter, self._forget, id(parameter))
        return self.pid2config.setdefault(id(parameter), {})

    def _forget(self, identity: int) -> None:
        self.pid2config.pop(identity, None)
        self._registered.discard(identity)

    def _lookup(self) -> Callable[[Tensor, Position], Config]:
        """A function that gives a parameter's overrides, good for one step."""
        # Holding the tensors keeps their ids from being reused meanwhile.
        by_module: dict[int, tuple[Any, Config]] = {}
        for module, configs in list(self._modules.items()):
            for name, config in configs.items():
                tensor = getattr(module, name, None)
                by_module.setdefault(id(tensor), (tensor, {}))[1].update(config)

        def overrides(parameter: Tensor, position: Position) -> Config:
            identity = id(parameter)
            config = self.pid2config.get(identity, {})
            if (
                (by_position := self.index2config.get(position))
                and identity not in self._registered
                and self._shapes.get(position, parameter.shape) == parameter.shape
            ):
                config = by_position | config
            return config | by_module[identity][1] if identity in by_module else config

        return overrides

    def _take_over(self, other: Any) -> None:
        """Adopts what was given to bitsandbytes' own manager."""
        self.pid2config |= other.pid2config
        self.index2config |= other.index2config
        for module, name, config in other.module_weight_config_triple:
            self.register_module_override(module, name, config)


def _tensors(op: str, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: expected tensors, got {type(tensor).__name__}")
    return tensors


def _checked(op: str, config: Mapping[str, Any]) -> Config:
    config = dict(config)
    # bitsandbytes' guide has long shown this key, which nothing reads.
    if config.pop("is_sparse", False):
        warnings.warn(f"{op}: is_sparse has no effect; skip_zeros may be meant", stacklevel=3)
    if unknown := sorted(set(config) - _settings.OVERRIDABLE):
        raise ValueError(
            f"{op}: expected settings among {sorted(_settings.OVERRIDABLE)}, got {unknown}"
        )
    _settings.check_storage(op, _settings.STORAGE_DEFAULTS | config)
    return config
