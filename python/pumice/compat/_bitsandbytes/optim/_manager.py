"""Settings for single parameters, shared by all optimizers of the process."""

import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, cast

import torch
from torch import Size, Tensor
from torch.nn import Module

from pumice.compat._bitsandbytes.optim import _settings

Config = dict[str, Any]
Position = tuple[int, int]


class GlobalOptimManager:
    """An override follows its tensor, and ends with it."""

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
        self.optimizer = None
        self.uses_config_override = False
        self._originals: dict[Position, tuple[weakref.ref[Tensor], Size]] = {}
        self._modules: weakref.WeakKeyDictionary[Module, dict[str, Config]]
        self._modules = weakref.WeakKeyDictionary()
        # Counts the calls of register_module_override, so that a step can tell a late one at once.
        self._registrations = 0

    @property
    def module_weight_config_triple(self) -> list[tuple[Module, str, Config]]:
        modules = list(self._modules.items())
        return [(module, *each) for module, configs in modules for each in configs.items()]

    def register_parameters(self, params: Iterable[Tensor] | Iterable[dict[str, Any]]) -> None:
        """Lets the overrides given so far reach copies that take these tensors' positions."""
        items: list[Any] = list(params)
        groups = items if items and isinstance(items[0], dict) else [{"params": items}]
        for gindex, group in enumerate(groups):
            # The optimizer needs a generator's tensors too.
            group["params"] = _tensors("register_parameters", group["params"])
            for pindex, parameter in enumerate(group["params"]):
                if config := self.pid2config.get(id(parameter)):
                    self.index2config[gindex, pindex] = config
                    self._originals[gindex, pindex] = weakref.ref(parameter), parameter.shape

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
        self.uses_config_override = True

    def register_module_override(
        self, module: Module, param_name: str, config: Mapping[str, Any]
    ) -> None:
        """Applies to whichever tensor is the module's `param_name` at an optimizer's first step."""
        op = "register_module_override"
        if not hasattr(module, param_name):
            raise ValueError(f"{op}: {type(module).__name__} has no parameter {param_name!r}")
        self._modules.setdefault(module, {})[param_name] = _checked(op, config)
        self._registrations += 1

    def _config_of(self, parameter: Tensor) -> Config:
        if id(parameter) not in self.pid2config:
            # A new tensor may get a dead one's id.
            weakref.finalize(parameter, self.pid2config.pop, id(parameter), None)
        return self.pid2config.setdefault(id(parameter), {})

    def _pass_to_copies(self, groups: list[dict[str, Any]]) -> None:
        """A position serves once: until an optimizer has the tensor itself, or its copy."""
        if not self.index2config:
            return
        at = {
            (gindex, pindex): parameter
            for gindex, group in enumerate(groups)
            for pindex, parameter in enumerate(group["params"])
        }
        identities = set(map(id, at.values()))
        for position, config in list(self.index2config.items()):
            reference, shape = self._originals.get(position, (lambda: None, None))
            if id(original := reference()) not in identities:
                heir = at.get(position)
                if heir is None or shape not in (None, heir.shape) or not _is_copy(heir, original):
                    continue
                own = self._config_of(heir)
                own.update(config | own)
            del self.index2config[position]

    def _of_modules(self, parameters: list[Tensor]) -> Iterator[tuple[str, Tensor, Config]]:
        identities = set(map(id, parameters))
        for module, name, config in self.module_weight_config_triple:
            if id(tensor := getattr(module, name, None)) in identities:
                yield f"{type(module).__name__}.{name}", cast(Tensor, tensor), config

    def _pass_from_modules(self, parameters: list[Tensor]) -> None:
        for name, tensor, config in self._of_modules(parameters):
            own = self._config_of(tensor)
            if lost := sorted(set(own) - set(config)):
                warnings.warn(
                    f"As in bitsandbytes, the override of {name} replaces the earlier one of "
                    f"{lost}; give all in one register_module_override, or use a group of "
                    "pumice.optim's classes",
                    stacklevel=2,
                )
            own.clear()
            own.update(config)

    def _missed(self, parameters: list[Tensor]) -> list[str]:
        """The parameters whose module's override is not in force."""
        return [
            name
            for name, tensor, config in self._of_modules(parameters)
            if not config.items() <= self.pid2config.get(id(tensor), {}).items()
        ]

    def _take_over(self, other: Any) -> None:
        """Adopts what was given to bitsandbytes' own manager."""
        self.pid2config |= other.pid2config
        self.index2config |= other.index2config
        for module, name, config in other.module_weight_config_triple:
            self.register_module_override(module, name, config)


def _is_copy(tensor: Tensor, original: Tensor | None) -> bool:
    """An original that is gone, as after `p = p.cuda()`, or has no values cannot deny it."""
    if original is None or original.is_meta or tensor.is_meta:
        return True
    return torch.equal(original.data.to(tensor.device, tensor.dtype), tensor.data)


def _tensors(op: str, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: expected tensors, got {type(tensor).__name__}")
    return tensors


def _checked(op: str, config: Mapping[str, Any]) -> Config:
    config = dict(config)
    if unknown := sorted(set(config) - _settings.KNOWN):
        warnings.warn(f"{op}: {unknown} has no effect, as in bitsandbytes", stacklevel=3)
    _settings.check_storage(op, _settings.STORAGE_DEFAULTS | config)
    return config
