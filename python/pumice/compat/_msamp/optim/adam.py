from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from pumice.compat._msamp.optim.adamw import LBAdamW


class LBAdam(LBAdamW):
    """Adds the weight decay to the gradient."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        maximize: bool = False,
        **more: Any,
    ) -> None:
        more |= {"betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(params, lr, maximize=maximize, **more)

    def _decouples(self) -> bool:
        return False


class DSAdam(LBAdam):
    """Takes the arguments of DeepSpeed's FusedAdam."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        **more: Any,
    ) -> None:
        self.adam_w_mode = adam_w_mode
        self.set_grad_none = set_grad_none
        more["bias_correction"] = bias_correction
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **more)

    def __getstate__(self) -> dict[str, Any]:
        own = {"adam_w_mode": self.adam_w_mode, "set_grad_none": self.set_grad_none}
        return super().__getstate__() | own

    def _decouples(self) -> bool:
        return bool(self.adam_w_mode)
