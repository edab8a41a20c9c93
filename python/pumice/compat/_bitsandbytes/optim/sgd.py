from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from pumice.compat._bitsandbytes.optim._arguments import derived, in_either_order
from pumice.compat._bitsandbytes.optim.optimizer import Optimizer1State


def _momentum_settings(optimizer: object, momentum: float, dampening: float) -> dict[str, Any]:
    if momentum == 0:
        raise NotImplementedError(f"{type(optimizer).__name__}: momentum=0 is not supported")
    return {"betas": (momentum, dampening), "eps": 0.0}


class SGD(Optimizer1State):
    """SGD with momentum. A group's `betas` are (momentum, dampening); dampening is ignored."""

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
        block_wise: bool | None = None,
    ) -> None:
        self._set_up("momentum", locals(), **_momentum_settings(self, momentum, dampening))


class SGD8bit(Optimizer1State):
    __init__ = derived(SGD.__init__, optim_bits=8)


class SGD32bit(Optimizer1State):
    __init__ = derived(SGD.__init__, optim_bits=32)
