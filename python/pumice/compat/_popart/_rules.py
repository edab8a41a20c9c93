"""PopART's update rules, as settings of a native session.

PopART clips whichever tensor its update operation reads, which is seldom the plain gradient.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pumice import _C, graph
from pumice.graph._internal import Optimizer


@dataclass(frozen=True, kw_only=True)
class SGD(graph.SGD):
    """Dampens from the first step on, also without a momentum.

    With a momentum it clips the velocity, which then shortens the step and is stored unclipped.
    """

    keeps_momentum: bool = False
    # The scaling that the clipped tensor still has.
    clip_gain: float = 1.0

    def _options(self, **more: Any) -> _C.StepOptions:
        return super()._options(always_dampens=True, **more)

    def _measured(
        self, gradient: Tensor, weight: Tensor, state: Mapping[str, Tensor], divisor: float
    ) -> Tensor:
        if not self.keeps_momentum:
            return gradient.float() * self.clip_gain
        decayed = gradient.float().add(weight, alpha=self.weight_decay * divisor)
        velocity = decayed * (1 - self.dampening)
        velocity.add_(state.get("momentum_buffer", 0), alpha=self.momentum * divisor)
        step = decayed.add_(velocity, alpha=self.momentum) if self.nesterov else velocity
        return step.mul_(self.clip_gain)

    def _clipped(self, factor: Tensor) -> tuple[Optimizer, Tensor | None]:
        if not self.keeps_momentum:
            return self, factor
        return dataclasses.replace(self, lr=self.lr * float(factor.nan_to_num())), None


@dataclass(frozen=True, kw_only=True)
class Adam(graph.Adam):
    """An L2 decay is clipped together with the gradient."""

    clip_gain: float = 1.0

    def _measured(
        self, gradient: Tensor, weight: Tensor, state: Mapping[str, Tensor], divisor: float
    ) -> Tensor:
        if self.weight_decay and not self.decoupled_weight_decay:
            gradient = gradient.float().add(weight, alpha=self.weight_decay * divisor)
        return gradient if self.clip_gain == 1 else gradient.float() * self.clip_gain

    def _clipped(self, factor: Tensor) -> tuple[Optimizer, Tensor | None]:
        if self.decoupled_weight_decay:
            return self, factor
        decay = self.weight_decay * float(factor.nan_to_num())
        return dataclasses.replace(self, weight_decay=decay), factor


@dataclass(frozen=True, kw_only=True)
class LAMB(Adam, graph.LAMB):
    pass


@dataclass(frozen=True, kw_only=True)
class AdaMax(Adam):
    _RULE = "Adamax"


@dataclass(frozen=True, kw_only=True)
class AdaGrad(Optimizer):
    _RULE = "Adagrad"

    eps: float


@dataclass(frozen=True, kw_only=True)
class RMSProp(Optimizer):
    _RULE = "RMSprop"

    eps: float
    alpha: float
    momentum: float
    centered: bool
