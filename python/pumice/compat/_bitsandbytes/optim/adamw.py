from pumice.compat._bitsandbytes.optim._arguments import derived
from pumice.compat._bitsandbytes.optim.adam import Adam
from pumice.compat._bitsandbytes.optim.optimizer import Optimizer2State


class _AdamW(Optimizer2State):
    __init__ = derived(Adam.__init__, {"weight_decay": 1e-2})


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
