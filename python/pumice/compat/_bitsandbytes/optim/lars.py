from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from pumice import _C
from pumice.compat._bitsandbytes.optim._arguments import in_either_order
from pumice.compat._bitsandbytes.optim.optimizer import Optimizer1State
from pumice.compat._bitsandbytes.optim.sgd import _momentum_settings
from pumice.optim._base import Group, settings
from pumice.optim._momentum import _MomentumRule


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


class _FixedLARS(Optimizer1State):
    @in_either_order
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        max_unorm: float = 0.02,
        *,
        block_wise: bool | None = False,
    ) -> None:
        self._set_up("lars", locals(), **_momentum_settings(self, momentum, dampening))


class LARS8bit(_FixedLARS):
    _BITS = 8


class LARS32bit(_FixedLARS):
    _BITS = 32


class PytorchLARS(_MomentumRule):
    """`LARS` with 32-bit state, under torch's names for settings and state."""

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
        arguments = settings(locals())
        fixed = {"state_bits": 32, "max_grad_norm": None, "percentile_clipping": 100}
        super().__init__(params, arguments | fixed | {"maximize": False})

    def _rule_options(self, group: Group) -> dict[str, Any]:
        return super()._rule_options(group) | {
            "trust": _C.Trust.clip if group["max_unorm"] else _C.Trust.none,
            "trust_coefficient": group["max_unorm"],
        }
