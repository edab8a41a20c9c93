from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from pumice.compat._bitsandbytes.optim._arguments import in_either_order
from pumice.compat._bitsandbytes.optim.optimizer import Optimizer2State


class _AdamW(Optimizer2State):
    @in_either_order
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool | None = None,
        is_paged: bool = False,
    ) -> None:
        self._set_up("adam", locals())


class AdamW(_AdamW):
    """`Adam` with a weight decay of 0.01 by default."""


class AdamW8bit(_AdamW):
    _BITS = 8


class AdamW32bit(_AdamW):
    _BITS = 32


class PagedAdamW(_AdamW):
    _PAGED = True


class PagedAdamW8bit(_AdamW):
    _BITS = 8
    _PAGED = True


class PagedAdamW32bit(_AdamW):
    _BITS = 32
    _PAGED = True
