from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from pumice.compat._bitsandbytes.optim._arguments import in_either_order
from pumice.compat._bitsandbytes.optim.optimizer import Optimizer2State


class _Adam(Optimizer2State):
    @in_either_order
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool | None = None,
        is_paged: bool = False,
    ) -> None:
        self._set_up("adam", locals())


class Adam(_Adam):
    """Adam whose weight decay is decoupled, as bitsandbytes' is and torch's is not."""


class Adam8bit(_Adam):
    _BITS = 8


class Adam32bit(_Adam):
    _BITS = 32


class PagedAdam(_Adam):
    _PAGED = True


class PagedAdam8bit(_Adam):
    _BITS = 8
    _PAGED = True


class PagedAdam32bit(_Adam):
    _BITS = 32
    _PAGED = True
