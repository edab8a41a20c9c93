"""PopART's optimizers, as settings of a native session."""

import enum
import glob
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

from pumice import graph
from pumice.compat._popart import _rules
from pumice.compat._popart._errors import as_popart_errors, require
from pumice.compat._popart._tuning import NAMES
from pumice.graph._internal import Optimizer

# A number, and whether it is constant.
Value = tuple[float, bool]

_UNDEFINED = NAMES["DataType"].UNDEFINED
_LACKS = "Pumice's adapter for popart does not provide"


class OptimizerValue(NamedTuple):
    number: float
    constant: bool = True

    def val(self) -> float:
        return self.number

    def isConst(self) -> bool:
        return self.constant


class AdaptiveMode(enum.Enum):
    AdaGrad = 0
    RMSProp = 1
    CenteredRMSProp = 2
    AdaDelta = 3


class AdamMode(enum.Enum):
    Adam = 0
    AdamNoBias = 1
    AdaMax = 2
    Lamb = 3
    LambNoBias = 4


class WeightDecayMode(enum.Enum):
    Decay = 0
    L2Regularization = 1


@dataclass
class ClipNormSettings:
    """`weightIds` is None for all weights."""

    weightIds: Sequence[str] | None
    maxNorm: float

    def __post_init__(self) -> None:
        self.weightIds = None if self.weightIds is None else list(self.weightIds)

    @staticmethod
    def clipWeights(weightIds: Sequence[str], maxNorm: float) -> "ClipNormSettings":
        return ClipNormSettings(weightIds, maxNorm)

    @staticmethod
    def clipAllWeights(maxNorm: float) -> "ClipNormSettings":
        return ClipNormSettings(None, maxNorm)


def _require_floats(optimizer: str, *types: Any) -> None:
    """State is always float32, which only rounds less than float16 would."""
    allowed = (_UNDEFINED, NAMES["DataType"].FLOAT, NAMES["DataType"].FLOAT16)
    for each in types:
        require(each in allowed, f"{optimizer}: expected a state of FLOAT or FLOAT16, got {each}")


class Base:
    # Under the names that insertSpecific takes.
    _DEFAULTS: ClassVar[dict[str, float]]
    # The prefix under which a momentum is stored.
    _momentum_prefix = "Accl3"

    def __init__(
        self, params: Mapping[str, Value] | None, clip_norm_settings: Sequence[ClipNormSettings]
    ) -> None:
        names = {f"default{name[0].upper()}{name[1:]}": name for name in self._DEFAULTS}
        if names.pop("defaultNesterov", None):
            names["nesterov"] = "nesterov"
        self._values = {name: (each, True) for name, each in self._DEFAULTS.items()}
        self._values["lossScaling"] = (1.0, True)
        self._values |= self._checked(params or {}, names | {"lossScaling": "lossScaling"})
        self._specific: dict[str, dict[str, Value]] = {}
        self._clip = list(clip_norm_settings)
        require(
            len(self._clip) < 2 or all(group.weightIds is not None for group in self._clip),
            "clipAllWeights must be the only clip group",
        )
        self._native()

    def insertSpecific(self, weight: str, params: Mapping[str, Value]) -> None:
        require(weight not in self._specific, f"{weight!r} has specific values already")
        own = self._checked(params, {name: name for name in self._DEFAULTS})
        with as_popart_errors():
            self._native_class()(**self._settings(self._values | own, 1))
        self._specific[weight] = own

    def getLossScalingVal(self) -> float:
        return self._values["lossScaling"][0]

    def __getattr__(self, name: str) -> Any:
        """`learningRates().getDefault()` and its like."""
        if not name.endswith("s") or name[:-1] not in self._DEFAULTS:
            raise AttributeError(f"{_LACKS} '{type(self).__name__}.{name}'")
        return lambda: SimpleNamespace(getDefault=lambda: OptimizerValue(*self._values[name[:-1]]))

    def _checked(self, params: Mapping[str, Value], names: Mapping[str, str]) -> dict[str, Value]:
        kind = type(self).__name__
        values = {}
        for key, value in params.items():
            require(key in names, f"{kind}: unknown key {key!r}; the keys are {', '.join(names)}")
            require(
                isinstance(value, tuple) and len(value) == 2,
                f"{kind}: expected {key} to be a tuple (value, isConst), got {value!r}",
            )
            name, number, constant = names[key], float(value[0]), bool(value[1])
            positive = name in ("eps", "lossScaling", "velocityScaling") or (
                name == "learningRate" and constant
            )
            holds, bound = (number > 0, "above") if positive else (number >= 0, "at least")
            require(holds, f"{kind}: expected {key} to be {bound} 0, got {number}")
            values[name] = (number, constant)
        return values

    @as_popart_errors()
    def _native(self, summed: int = 1, previous: "Base | None" = None) -> Optimizer:
        """`summed` is how many gradients a plain SGD clips before it divides by their number.

        `previous` took the last step, if this one is to take its first.
        """

        def settings(weight: str) -> dict[str, Any]:
            own = self._settings(self._values_of(weight), summed)
            return self._after(own, previous._values_of(weight)) if previous else own

        per_weight = {glob.escape(name): settings(name) for name in self._specific}
        return self._native_class()(**settings(""), per_weight=per_weight)

    def _values_of(self, weight: str) -> dict[str, Value]:
        return self._values | self._specific.get(weight, {})

    def _after(self, settings: dict[str, Any], previous: Mapping[str, Value]) -> dict[str, Any]:
        return settings

    def _native_clip(self) -> float | list[graph.ClipGroup]:
        if self._clip and self._clip[0].weightIds is None:
            return self._clip[0].maxNorm
        return [
            graph.ClipGroup([glob.escape(name) for name in group.weightIds or ()], group.maxNorm)
            for group in self._clip
        ]

    def _require_successor(self, new: "Base") -> None:
        refusal = "cannot replace the optimizer:"
        require(self._kind() == new._kind(), f"{refusal} {self._kind()} would become {new._kind()}")
        require(self._clip == new._clip, f"{refusal} the clip groups differ")
        require(
            self._specific.keys() == new._specific.keys(),
            f"{refusal} other weights have specific values",
        )
        for weight in ("", *self._specific):
            ours, theirs = self._values_of(weight), new._values_of(weight)
            for name, (number, constant) in ours.items():
                what = f"{name} of {weight!r}" if weight else name
                require(constant == theirs[name][1], f"{refusal} the constness of {what} differs")
                require(not constant or number == theirs[name][0], f"{refusal} {what} is constant")

    def _kind(self) -> str:
        raise NotImplementedError

    def _native_class(self) -> type[Optimizer]:
        raise NotImplementedError

    def _settings(self, values: Mapping[str, Value], summed: int) -> dict[str, Any]:
        raise NotImplementedError


class SGD(Base):
    _DEFAULTS: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0.0,
        "momentum": 0.0,
        "dampening": 0.0,
        "velocityScaling": 1.0,
        "nesterov": 0.0,
    }

    def __init__(
        self,
        pyd: Mapping[str, Value] | None = None,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        accumulatorAndMomentum: Any = NAMES["SGDAccumulatorAndMomentum"].Combined,
        accumType: Any = _UNDEFINED,
        accl1Type: Any = _UNDEFINED,
    ) -> None:
        _require_floats("SGD", accumType, accl1Type)
        self._separate = accumulatorAndMomentum is NAMES["SGDAccumulatorAndMomentum"].Separate
        self._momentum_prefix = "Accl1" if self._separate else "Accl"
        super().__init__(pyd, clip_norm_settings)

    def _kind(self) -> str:
        return "SGD with a separate accumulator" if self._separate else "SGD"

    def _native_class(self) -> type[Optimizer]:
        return _rules.SGD

    def _settings(self, values: Mapping[str, Value], summed: int) -> dict[str, Any]:
        momentum, nesterov = values["momentum"][0], bool(values["nesterov"][0])
        has_velocity = values["momentum"] != (0, True)
        gain = values["velocityScaling"][0] if has_velocity else values["lossScaling"][0] * summed
        return {
            "lr": values["learningRate"][0],
            "weight_decay": values["weightDecay"][0],
            "momentum": momentum,
            # Without a momentum, Nesterov's step is the plain gradient.
            "dampening": 0.0 if nesterov and not momentum else values["dampening"][0],
            "nesterov": nesterov and momentum > 0,
            "keeps_momentum": has_velocity,
            "clip_gain": gain,
        }

    def _after(self, settings: dict[str, Any], previous: Mapping[str, Value]) -> dict[str, Any]:
        """A combined accumulator takes its momentum and its decay at the end of the step before."""
        share = 1 - settings["dampening"]
        if (
            self._separate
            or previous["nesterov"][0]
            or share <= 0
            or not settings["keeps_momentum"]
        ):
            return settings
        decay = previous["weightDecay"][0] * (1 - previous["dampening"][0]) / share
        return settings | {"momentum": previous["momentum"][0], "weight_decay": decay}


class ConstSGD(SGD):
    def __init__(
        self,
        learning_rate: float,
        weight_decay: float = 0.0,
        loss_scaling: float = 1.0,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
    ) -> None:
        params = {
            "defaultLearningRate": (learning_rate, True),
            "defaultWeightDecay": (weight_decay, True),
            "lossScaling": (loss_scaling, True),
        }
        super().__init__(params, clip_norm_settings)


class _WithModes(Base):
    def _set_modes(self, modes: type[enum.Enum], mode: enum.Enum, decay: WeightDecayMode) -> None:
        op = type(self).__name__
        require(isinstance(mode, modes), f"{op}: expected an {modes.__name__}, got {mode!r}")
        require(
            isinstance(decay, WeightDecayMode), f"{op}: expected a WeightDecayMode, got {decay!r}"
        )
        self._mode, self._decay_mode = mode, decay

    def _kind(self) -> str:
        return f"{self._mode.name} with {self._decay_mode.name}"


class Adam(_WithModes):
    """State is always unscaled, so `scaled_optimizer_state` changes only what is clipped."""

    _DEFAULTS: ClassVar = {
        "learningRate": 0.1,
        "weightDecay": 0.0,
        "beta1": 0.9,
        "beta2": 0.999,
        "eps": 1e-6,
        "maxWeightNorm": 10.0,
    }

    def __init__(
        self,
        values: Mapping[str, Value] | None = None,
        mode: AdamMode = AdamMode.Adam,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: Any = _UNDEFINED,
        accl1_type: Any = _UNDEFINED,
        accl2_type: Any = _UNDEFINED,
        clip_norm_settings: Sequence[ClipNormSettings] = (),
        scaled_optimizer_state: bool = False,
    ) -> None:
        _require_floats("Adam", accum_type, accl1_type, accl2_type)
        self._set_modes(AdamMode, mode, weight_decay_mode)
        self._scaled = scaled_optimizer_state
        super().__init__(values, clip_norm_settings)

    def _native_class(self) -> type[Optimizer]:
        if self._mode is AdamMode.AdaMax:
            return _rules.AdaMax
        return _rules.LAMB if self._mode in (AdamMode.Lamb, AdamMode.LambNoBias) else _rules.Adam

    def _settings(self, values: Mapping[str, Value], summed: int) -> dict[str, Any]:
        settings = {
            "lr": values["learningRate"][0],
            "weight_decay": values["weightDecay"][0],
            "betas": (values["beta1"][0], values["beta2"][0]),
            "eps": values["eps"][0],
            "bias_correction": self._mode not in (AdamMode.AdamNoBias, AdamMode.LambNoBias),
            "decoupled_weight_decay": self._decay_mode is WeightDecayMode.Decay,
            "clip_gain": values["lossScaling"][0] if self._scaled else 1.0,
        }
        if self._native_class() is _rules.LAMB:
            settings["max_weight_norm"] = values["maxWeightNorm"][0]
        return settings


class Adaptive(_WithModes):
    _DEFAULTS: ClassVar = {
        "learningRate": 0.01,
        "weightDecay": 0.0,
        "alpha": 0.99,
        "momentum": 0.0,
        "eps": 1e-6,
    }

    def __init__(
        self,
        values: Mapping[str, Value] | None = None,
        mode: AdaptiveMode = AdaptiveMode.RMSProp,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.Decay,
        accum_type: Any = _UNDEFINED,
        accl1_type: Any = _UNDEFINED,
        accl2_type: Any = _UNDEFINED,
        accl3_type: Any = _UNDEFINED,
        rmsprop_tf_variant: bool = False,
    ) -> None:
        self._set_modes(AdaptiveMode, mode, weight_decay_mode)
        require(mode is not AdaptiveMode.AdaDelta, f"{_LACKS} AdaptiveMode.AdaDelta")
        require(not rmsprop_tf_variant, f"{_LACKS} rmsprop_tf_variant=True")
        _require_floats("Adaptive", accum_type, accl1_type, accl2_type, accl3_type)
        super().__init__(values, ())

    def _native_class(self) -> type[Optimizer]:
        return _rules.AdaGrad if self._mode is AdaptiveMode.AdaGrad else _rules.RMSProp

    def _settings(self, values: Mapping[str, Value], summed: int) -> dict[str, Any]:
        momentum, is_constant = values["momentum"]
        settings = {
            "lr": values["learningRate"][0],
            "weight_decay": values["weightDecay"][0],
            "eps": values["eps"][0],
            "decoupled_weight_decay": self._decay_mode is WeightDecayMode.Decay,
        }
        if self._mode is AdaptiveMode.AdaGrad:
            require(momentum == 0, f"{_LACKS} AdaGrad with a momentum")
            return settings
        return settings | {
            "alpha": values["alpha"][0],
            # This is 0 in float32, yet keeps the buffer for a momentum that starts later.
            "momentum": momentum if momentum or is_constant else sys.float_info.min,
            "centered": self._mode is AdaptiveMode.CenteredRMSProp,
        }
