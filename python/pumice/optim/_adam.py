"""Adam and the rules that build on it."""

from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from pumice.optim.base import Group, settings
from pumice.optim.native import NativeOptimizer

__all__ = ["LAMB", "AdEMAMix", "Adam", "AdamW"]


class Adam(NativeOptimizer):
    """`torch.optim.Adam` with 8-bit state and fused clipping."""

    _RULE = "Adam"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        state_bits: int = 8,
        weight_bits: int = 16,
        gradient_bits: int | None = None,
        step_in_backward: bool = False,
        max_grad_norm: float | None = None,
        percentile_clipping: int = 100,
    ) -> None:
        super().__init__(params, settings(locals()))


class AdamW(Adam):
    """`torch.optim.AdamW` with 8-bit state and fused clipping."""

    _IMPLIED: ClassVar[Group] = Adam._IMPLIED | {"decoupled_weight_decay": True}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_bits: int = 8,
        weight_bits: int = 16,
        gradient_bits: int | None = None,
        step_in_backward: bool = False,
        max_grad_norm: float | None = None,
        percentile_clipping: int = 100,
    ) -> None:
        NativeOptimizer.__init__(self, params, settings(locals()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # As in torch, an Adam checkpoint does not turn AdamW into Adam.
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True


class LAMB(NativeOptimizer):
    """You et al., "Large Batch Optimization for Deep Learning" (2020), Algorithm 2.

    Each tensor moves by lr times its own norm, along Adam's direction plus weight_decay * weight.
    """

    _RULE = "LAMB"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 1e-2,
        *,
        bias_correction: bool = True,
        maximize: bool = False,
        state_bits: int = 8,
        weight_bits: int = 16,
        gradient_bits: int | None = None,
        step_in_backward: bool = False,
        max_grad_norm: float | None = None,
        percentile_clipping: int = 100,
    ) -> None:
        super().__init__(params, settings(locals()))


class AdEMAMix(NativeOptimizer):
    """Pagliardini et al., "The AdEMAMix Optimizer" (2024): AdamW plus alpha times a slow mean.

    `t_alpha` and `t_beta3` warm alpha and the slow mean's beta up over that many steps.
    """

    _RULE = "AdEMAMix"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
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
