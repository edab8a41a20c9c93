"""apex's FusedAdam: AdamW unless `adam_w_mode` is off."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from pumice import _C
from pumice._engine import Batch, Controls, rules
from pumice._torch import outside_compiler
from pumice.compat._apex._lists import scale_in_place
from pumice.compat._apex.optimizers._base import FusedOptimizer, refuse_amsgrad
from pumice.optim.base import Group


class FusedAdam(FusedOptimizer):
    _MOMENTS = ("exp_avg", "exp_avg_sq")
    _ATTRIBUTES = ("adam_w_mode", "set_grad_none", "capturable", "master_weights")
    _NATIVE = "AdamW"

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
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        refuse_amsgrad(self, amsgrad)
        if master_weights and not capturable:
            raise RuntimeError("FusedAdam: master_weights=True needs capturable=True, as in apex")
        self.adam_w_mode = int(adam_w_mode)
        self.set_grad_none = set_grad_none
        self.capturable = capturable
        self.master_weights = master_weights
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay})
        if capturable:
            for group in self.param_groups:
                device = group["params"][0].device if group["params"] else None
                group["lr"] = torch.tensor(float(group["lr"]), dtype=torch.float32, device=device)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A GradScaler then leaves unscaling and skipping to the step, on the device."""
        return self.capturable

    @outside_compiler
    def step(
        self,
        closure: Callable[[], float] | None = None,
        grads: None = None,
        output_params: None = None,
        scale: None = None,
        grad_norms: None = None,
        **named: None,
    ) -> Any:
        # Were grad_scaler in the signature, GradScaler would take its deprecated route.
        if named not in ({}, {"grad_scaler": None}):
            raise TypeError(f"FusedAdam: step does not take {named}; call scaler.step(optimizer)")
        if any(each is not None for each in (grads, output_params, scale, grad_norms)):
            raise RuntimeError(
                "FusedAdam: step no longer takes grads, output_params, scale or grad_norms"
            )
        return self._step(closure)

    def _run(self, batches: list[Batch]) -> Controls:
        """Under a GradScaler, a step that is taken leaves the gradients unscaled, as in apex."""
        controls = super()._run(batches)
        if controls.loss_scale is not None:
            factor = controls.loss_scale.double().reciprocal().reshape(())
            if controls.skipped is not None:
                factor = factor.masked_fill(controls.skipped.to(factor.device).bool().any(), 1)
            gradients = (p.grad for p in self._parameters() if p.grad is not None)
            scale_in_place(self._name, gradients, factor)
        return controls

    def _options(self, group: Group, lr: Any) -> _C.StepOptions:
        return rules.step_options(
            self._name,
            "AdamW" if self.adam_w_mode else "Adam",
            {name: group[name] for name in ("betas", "eps", "weight_decay")},
            lr=lr,
            bias_correction=bool(group["bias_correction"]),
        )
