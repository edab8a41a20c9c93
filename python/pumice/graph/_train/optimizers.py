"""The settings of a session's optimizer. They are immutable; the session holds the state."""

import dataclasses
import fnmatch
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from pumice import _C
from pumice._engine import rules
from pumice._engine.rules import Moment


@dataclass(frozen=True)
class Optimizer:
    """`per_weight` maps names or patterns of weights to settings that replace the others."""

    _RULE: ClassVar[str]

    lr: float = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = False
    state_bits: int = 32
    per_weight: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        name = type(self).__name__
        for setting in dataclasses.fields(self):
            object.__setattr__(self, setting.name, _plain(getattr(self, setting.name)))
        if self.state_bits not in (8, 32):
            raise ValueError(f"{name}: expected state_bits to be 8 or 32, got {self.state_bits!r}")
        self._options()
        for overrides in self.per_weight.values():
            self._changed({**overrides, "per_weight": {}})

    def _changed(self, values: Mapping[str, Any]) -> "Optimizer":
        known = [setting.name for setting in dataclasses.fields(self)]
        if unknown := [name for name in values if name not in known]:
            raise ValueError(
                f"{type(self).__name__} has no setting {unknown[0]!r}; it has {', '.join(known)}"
            )
        return dataclasses.replace(self, **values)

    def _options(self, **more: Any) -> _C.StepOptions:
        """Each setting that `_C.StepOptions` has a field for is that field."""
        fields = {name: each for name, each in vars(self).items() if hasattr(_C.StepOptions, name)}
        return rules.step_options(type(self).__name__, self._RULE, vars(self), **fields, **more)

    def _moments(self) -> tuple[Moment, ...]:
        return rules.active_moments(self._options())

    def _measured(
        self, gradient: Tensor, weight: Tensor, state: Mapping[str, Tensor], divisor: float
    ) -> Tensor:
        """What enters a clip group's norm. Like `gradient`, it is yet to be divided."""
        return gradient

    def _clipped(self, factor: Tensor) -> tuple["Optimizer", Tensor | None]:
        """The settings for a step with this clip factor, and the factor for its gradient."""
        return self, factor


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer):
    """The rule of `torch.optim.SGD`."""

    _RULE = "SGD"

    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """The rule of `torch.optim.Adam`, or with `decoupled_weight_decay` of `AdamW`."""

    _RULE = "Adam"

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    bias_correction: bool = True


@dataclass(frozen=True, kw_only=True)
class LAMB(Adam):
    """Adam's direction, scaled for each weight to the length min(|weight|, max_weight_norm)."""

    _RULE = "LAMB"

    eps: float = 1e-6
    decoupled_weight_decay: bool = True
    max_weight_norm: float = math.inf


@dataclass(frozen=True)
class ClipGroup:
    """Weights, by name or pattern, whose gradients are scaled to a joint norm of at most this."""

    weights: str | Sequence[str]
    max_norm: float

    def __post_init__(self) -> None:
        if not isinstance(self.max_norm, numbers.Real) or not 0 < self.max_norm < math.inf:
            raise ValueError(f"expected a clip threshold above 0, got {self.max_norm!r}")
        names = (self.weights,) if isinstance(self.weights, str) else tuple(self.weights)
        object.__setattr__(self, "weights", names)


def matching(pattern: str, trainable: Collection[str], purpose: str) -> list[str]:
    """An exact name wins, since names may hold a pattern's special characters."""
    found = [pattern] if pattern in trainable else fnmatch.filter(trainable, pattern)
    if not found:
        some = ", ".join(list(trainable)[:8]) + (", ..." if len(trainable) > 8 else "")
        raise ValueError(f"{purpose}: no trainable weight matches {pattern!r}; there are {some}")
    return found


def _plain(value: Any) -> Any:
    """Built-in types only, which a session file can hold, and no container of the caller's."""
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return _plain(value.tolist()) if hasattr(value, "tolist") else value
