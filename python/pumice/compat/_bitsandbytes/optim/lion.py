from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from pumice.compat._bitsandbytes.optim._arguments import derived, in_either_order
from pumice.compat._bitsandbytes.optim.optimizer import Optimizer1State


class Lion(Optimizer1State):
    """Steps by the sign of a blend of momentum and gradient, with decoupled decay."""

    @in_either_order
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool | None = None,
        is_paged: bool = False,
    ) -> None:
        self._set_up("lion", locals(), eps=0.0)


class Lion8bit(Optimizer1State):
    __init__ = derived(Lion.__init__, optim_bits=8)


class Lion32bit(Optimizer1State):
    __init__ = derived(Lion.__init__, optim_bits=32)


class PagedLion(Optimizer1State):
    __init__ = derived(Lion.__init__, is_paged=True)


class PagedLion8bit(Optimizer1State):
    __init__ = derived(Lion.__init__, optim_bits=8, is_paged=True)


class PagedLion32bit(Optimizer1State):
    __init__ = derived(Lion.__init__, optim_bits=32, is_paged=True)
