from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from pumice.compat._bitsandbytes.optim._arguments import derived, in_either_order
from pumice.compat._bitsandbytes.optim.optimizer import Optimizer1State


class RMSprop(Optimizer1State):
    """RMSprop, not centered. A group's `betas` are (alpha, momentum); momentum is ignored."""

    @in_either_order
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool | None = None,
    ) -> None:
        if alpha == 0 or centered:
            option = "centered=True" if centered else "alpha=0"
            raise NotImplementedError(f"{self._name}: {option} is not supported")
        self._set_up("rmsprop", locals(), betas=(alpha, momentum))


class RMSprop8bit(Optimizer1State):
    __init__ = derived(RMSprop.__init__, optim_bits=8)


class RMSprop32bit(Optimizer1State):
    __init__ = derived(RMSprop.__init__, optim_bits=32)
