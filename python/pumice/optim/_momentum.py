"""The rules that keep at most a momentum."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from pumice.optim.base import settings
from pumice.optim.native import NativeOptimizer

__all__ = ["LARS", "SGD", "Lion"]


class SGD(NativeOptimizer):
    """`torch.optim.SGD` with 16-bit momentum and fused clipping."""

    _RULE = "SGD"
    _TAKES_SPARSE = True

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
        weight_bits: int = 16,
        gradient_bits: int | None = None,
        step_in_backward: bool = False,
        max_grad_norm: float | None = None,
        percentile_clipping: int = 100,
    ) -> None:
        super().__init__(params, settings(locals()))


class LARS(NativeOptimizer):
    """You et al., "Large Batch Training of Convolutional Networks" (2017), Algorithm 1.

    The momentum accumulates lr * trust * (g + weight_decay * w), where for each tensor
    trust = trust_coefficient * |w| / (|g| + weight_decay * |w|).
    """

    _RULE = "LARS"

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
        weight_bits: int = 16,
        gradient_bits: int | None = None,
        step_in_backward: bool = False,
        max_grad_norm: float | None = None,
        percentile_clipping: int = 100,
    ) -> None:
        super().__init__(params, settings(locals()))


class Lion(NativeOptimizer):
    """Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023), with decoupled decay."""

    _RULE = "Lion"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        state_bits: int = 8,
        weight_bits: int = 16,
        gradient_bits: int | None = None,
        step_in_backward: bool = False,
        max_grad_norm: float | None = None,
        percentile_clipping: int = 100,
    ) -> None:
        super().__init__(params, settings(locals()))
