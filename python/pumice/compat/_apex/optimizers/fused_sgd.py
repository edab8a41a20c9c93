"""apex's FusedSGD: torch's SGD, with the choice of decaying after the momentum."""

import warnings
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from pumice import _C
from pumice._engine import rules
from pumice.compat._apex.optimizers._base import FusedOptimizer
from pumice.optim.base import Group


class FusedSGD(FusedOptimizer):
    _MOMENTS = ("momentum_buffer",)
    _ATTRIBUTES = ("wd_after_momentum", "materialize_master_grads", "set_grad_none")
    _NATIVE = "SGD"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        if not materialize_master_grads:
            warnings.warn(
                "FusedSGD: materialize_master_grads=False has no effect without apex.amp, as in "
                "apex; pumice.optim.SGD with weight_bits=24 needs no float32 gradients",
                stacklevel=2,
            )
        self.wd_after_momentum = wd_after_momentum
        self.materialize_master_grads = materialize_master_grads
        self.set_grad_none = set_grad_none
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening}
        super().__init__(params, defaults | {"weight_decay": weight_decay, "nesterov": nesterov})

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and param_group.get("lr", self.defaults["lr"]) is None:
            raise ValueError("FusedSGD: expected lr, for the optimizer or each group, got none")
        super().add_param_group(param_group)

    def _step_of(self, group_step: int, is_new: bool) -> int:
        """At step 1 the gradient is not dampened. Later numbers only key the rounding noise.

        apex also makes a buffer while the momentum is 0, so only a parameter's first step is new.
        """
        return 1 if is_new else group_step + 1

    def _options(self, group: Group, lr: Any) -> _C.StepOptions:
        return rules.step_options(
            self._name,
            "SGD",
            {name: group[name] for name in ("momentum", "dampening", "nesterov", "weight_decay")},
            lr=lr,
            decoupled_weight_decay=bool(self.wd_after_momentum),
        )
