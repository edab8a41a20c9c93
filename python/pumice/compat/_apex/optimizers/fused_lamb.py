"""apex's FusedLAMB. It clips the joint norm of all gradients, and unless `use_nvlamb` it gives
groups without weight decay no trust ratio."""

import numbers
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from pumice import _C
from pumice._engine import Batch, Clipping, Controls, clipping, rules
from pumice.compat._apex.optimizers._base import FusedOptimizer, refuse_amsgrad
from pumice.optim.base import Group


class FusedLAMB(FusedOptimizer):
    _MOMENTS = ("exp_avg", "exp_avg_sq")
    _ATTRIBUTES = ("adam_w_mode", "set_grad_none", "use_nvlamb")
    _NATIVE = "LAMB"
    adam_w_mode: int
    use_nvlamb: bool

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        refuse_amsgrad(self, amsgrad)
        if not (isinstance(max_grad_norm, numbers.Real) and max_grad_norm > 0):
            raise ValueError(
                f"FusedLAMB: expected max_grad_norm to be positive, got {max_grad_norm!r}"
            )
        self.adam_w_mode = int(adam_w_mode)
        self.set_grad_none = set_grad_none
        self.use_nvlamb = use_nvlamb
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
        }
        self.defaults = defaults
        super().__init__(params, defaults)

    def _ignored(self, group: Group) -> list[str]:
        differs = group["max_grad_norm"] != self.defaults["max_grad_norm"]
        return super()._ignored(group) + ["max_grad_norm"] * differs

    def _clipping(self, group: Group) -> Clipping:
        return Clipping(float(self.defaults["max_grad_norm"]))

    def _measure(
        self, batches: list[Batch], grad_scale: Tensor | None, found_inf: Tensor | None
    ) -> Controls:
        """apex adds no epsilon to the norm."""
        controls = super()._measure(batches, grad_scale, found_inf)
        for name, norm in controls.clip_group_norms.items():
            limit = float(self.defaults["max_grad_norm"])
            controls.clip_factors[name] = clipping.clip_factor(norm, limit, epsilon=0)
        return controls

    def _options(self, group: Group, lr: Any) -> _C.StepOptions:
        trusts = self.use_nvlamb or group["weight_decay"] != 0
        return rules.step_options(
            self._name,
            "LAMB",
            {name: group[name] for name in ("betas", "eps", "weight_decay", "bias_correction")},
            lr=lr,
            trust=_C.Trust.lamb if trusts else _C.Trust.none,
            grad_averaging=bool(group["grad_averaging"]),
            decoupled_weight_decay=bool(self.adam_w_mode),
        )
