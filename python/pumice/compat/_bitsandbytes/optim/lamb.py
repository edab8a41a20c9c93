from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from pumice.compat._bitsandbytes.optim._arguments import derived, in_either_order
from pumice.compat._bitsandbytes.optim.optimizer import Optimizer2State


class LAMB(Optimizer2State):
    """Adam whose direction is clipped to `max_unorm` times the weight's norm.

    As in bitsandbytes, 8-bit state with blocks is not clipped.
    """

    @in_either_order
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool | None = None,
        max_unorm: float = 1.0,
    ) -> None:
        self._set_up("lamb", locals())


class LAMB8bit(Optimizer2State):
    __init__ = derived(LAMB.__init__, optim_bits=8)


class LAMB32bit(Optimizer2State):
    __init__ = derived(LAMB.__init__, optim_bits=32)
