from torch import Tensor
from torch.optim.optimizer import ParamsT

from pumice.compat._bitsandbytes.optim._arguments import derived
from pumice.compat._bitsandbytes.optim.optimizer import Optimizer2State


class AdEMAMix(Optimizer2State):
    """AdamW plus alpha times a slow mean. `state1` stacks the fast mean and the slow one."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
    ) -> None:
        self._set_up("ademamix", locals())


class AdEMAMix8bit(AdEMAMix):
    __init__ = derived(AdEMAMix.__init__, optim_bits=8)


class AdEMAMix32bit(AdEMAMix):
    __init__ = derived(AdEMAMix.__init__, optim_bits=32)


class PagedAdEMAMix(AdEMAMix):
    __init__ = derived(AdEMAMix.__init__, is_paged=True)


class PagedAdEMAMix8bit(AdEMAMix8bit):
    __init__ = derived(AdEMAMix.__init__, optim_bits=8, is_paged=True)


class PagedAdEMAMix32bit(AdEMAMix32bit):
    __init__ = derived(AdEMAMix.__init__, optim_bits=32, is_paged=True)
