from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from pumice.compat._bitsandbytes.optim._arguments import derived, in_either_order
from pumice.compat._bitsandbytes.optim.optimizer import Optimizer1State


class _Adagrad(Optimizer1State):
    @in_either_order
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        percentile_clipping: int = 100,
        block_wise: bool | None = None,
    ) -> None:
        arguments = dict(locals())
        for name in ("lr_decay", "initial_accumulator_value"):
            if arguments[name] != 0:
                raise ValueError(f"{self._name}: expected {name} to be 0, got {arguments[name]}")
        self._set_up("adagrad", arguments, betas=(0.0, 0.0))


class Adagrad(_Adagrad):
    """Adagrad without `lr_decay` or an initial sum."""


class Adagrad8bit(_Adagrad):
    __init__ = derived(Adagrad.__init__, {"optim_bits": 8})
    _BITS = 8


class Adagrad32bit(_Adagrad):
    _BITS = 32
