"""apex's FusedAdagrad, whose decay is decoupled if `adagrad_w_mode` is on."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from pumice import _C
from pumice._engine import rules
from pumice.compat._apex.optimizers._base import FusedOptimizer
from pumice.optim.base import Group


class FusedAdagrad(FusedOptimizer):
    _MOMENTS = ("sum",)
    _ATTRIBUTES = ("adagrad_w_mode", "set_grad_none")
    _NATIVE = "Adagrad"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        self.adagrad_w_mode = int(adagrad_w_mode)
        self.set_grad_none = set_grad_none
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})

    def _options(self, group: Group, lr: Any) -> _C.StepOptions:
        return rules.step_options(
            self._name,
            "Adagrad",
            {name: group[name] for name in ("eps", "weight_decay")},
            lr=lr,
            decoupled_weight_decay=bool(self.adagrad_w_mode),
        )
