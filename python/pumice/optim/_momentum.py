"""The rules that keep at most a momentum."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from pumice import _C
from pumice.optim._base import Group, NativeOptimizer, betas_of, settings
from pumice.optim._moments import Moment


class _MomentumRule(NativeOptimizer):
    _MOMENTS = (Moment("momentum_buffer", signed=True),)
    _NEEDS_STEP = False

    def _rule_options(self, group: Group) -> dict[str, Any]:
        return {
            "rule": _C.Rule.sgd,
            "momentum": group["momentum"],
            "dampening": group["dampening"],
            "nesterov": bool(group["nesterov"]),
        }

    def _active_moments(self, group: Group) -> tuple[Moment, ...]:
        return self._MOMENTS if group["momentum"] != 0 else ()


class SGD(_MomentumRule):
    """`torch.optim.SGD` with 8-bit state and fused clipping."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        state_bits: int = 8,
        max_grad_norm: float | None = None,
        percentile_clipping: int = 100,
    ) -> None:
        super().__init__(params, settings(locals()))


class LARS(_MomentumRule):
    """You et al., "Large Batch Training of Convolutional Networks" (2017), Algorithm 1.

    The momentum accumulates lr * trust * (g + weight_decay * w), where for each tensor
    trust = trust_coefficient * |w| / (|g| + weight_decay * |w|).
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        momentum: float = 0.9,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        trust_coefficient: float = 1e-3,
        maximize: bool = False,
        state_bits: int = 8,
        max_grad_norm: float | None = None,
        percentile_clipping: int = 100,
    ) -> None:
        super().__init__(params, settings(locals()))

    def _rule_options(self, group: Group) -> dict[str, Any]:
        return super()._rule_options(group) | {
            "trust": _C.Trust.lars,
            "trust_coefficient": group["trust_coefficient"],
        }


class Lion(NativeOptimizer):
    """Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023), with decoupled decay."""

    _MOMENTS = (Moment("exp_avg", signed=True),)
    _NEEDS_STEP = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        state_bits: int = 8,
        max_grad_norm: float | None = None,
        percentile_clipping: int = 100,
    ) -> None:
        super().__init__(params, settings(locals()))

    def _rule_options(self, group: Group) -> dict[str, Any]:
        return {"rule": _C.Rule.lion, "decoupled_weight_decay": True, **betas_of(group, 2)}
