from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from pumice import _C
from pumice._engine import rules
from pumice.compat._bitsandbytes.optim._arguments import derived, in_either_order
from pumice.compat._bitsandbytes.optim._settings import warn_ignored
from pumice.compat._bitsandbytes.optim.optimizer import Optimizer1State
from pumice.compat._bitsandbytes.optim.sgd import _momentum_settings
from pumice.optim.base import Group, settings
from pumice.optim.native import NativeOptimizer


class LARS(Optimizer1State):
    """SGD whose momentum is clipped to `max_unorm` times the weight's norm."""

    @in_either_order
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        max_unorm: float = 0.02,
        *,
        block_wise: bool | None = False,
    ) -> None:
        self._set_up("lars", locals(), **_momentum_settings(self, momentum, dampening))


class LARS8bit(Optimizer1State):
    __init__ = derived(LARS.__init__, optim_bits=8)


class LARS32bit(Optimizer1State):
    __init__ = derived(LARS.__init__, optim_bits=32)


class PytorchLARS(NativeOptimizer):
    """`LARS` with 32-bit state, under torch's names for settings and state."""

    _RULE = "SGD"
    _IMPLIED: ClassVar[Group] = NativeOptimizer._IMPLIED | {
        "state_bits": 32,
        "max_grad_norm": None,
        "percentile_clipping": 100,
        "maximize": False,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.01,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        max_unorm: float = 0.02,
    ) -> None:
        super().__init__(params, settings(locals()))

    def _options(self, group: Group, lr: Any) -> _C.StepOptions:
        if group["maximize"]:
            warn_ignored(self, "LARS", "maximize", group["maximize"])
        limit = group["max_unorm"]
        trust = {"trust": _C.Trust.clip if limit else _C.Trust.none, "trust_coefficient": limit}
        return rules.step_options(self._name, self._RULE, group, lr=lr, maximize=False, **trust)
