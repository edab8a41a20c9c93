import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import ParamsT, StateDict

from pumice import fp8
from pumice.compat._msamp.nn.parameter import scaling_parameters
from pumice.distributed._internal import average_gradients

_MOMENT_FORMATS = {
    torch.uint8: "e4m3",
    torch.int8: "e5m2",
    torch.float16: "float16",
    torch.float32: "float32",
}


class LBAdamW(fp8.AdamW):
    """AdamW with low-bit moments. torch.uint8 means E4M3, and torch.int8 E5M2."""

    set_grad_none = False
    # The parameters whose gradients count as zeros, although they were freed.
    _zeroed: frozenset[Tensor] = frozenset()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        exp_avg_dtype: torch.dtype = torch.uint8,
        exp_avg_sq_dtype: torch.dtype = torch.float16,
        tensor_scale: bool = True,
        **defaults: Any,
    ) -> None:
        if amsgrad:
            warnings.warn(
                f"{self._name}: amsgrad=True has no effect, as in MS-AMP; pumice.optim.AdamW "
                "honours it",
                stacklevel=2,
            )
        if not tensor_scale:
            warnings.warn(
                f"{self._name}: tensor_scale=False has no effect, since low-bit moments are always "
                "scaled here, which only rounds less",
                stacklevel=2,
            )
        translated = {
            "decoupled_weight_decay": self._decouples(),
            "exp_avg_format": self._format_of("exp_avg_dtype", exp_avg_dtype),
            "exp_avg_sq_format": self._format_of("exp_avg_sq_dtype", exp_avg_sq_dtype),
        }
        # `defaults` has these under their native names, when an optimizer is built from another's.
        more: dict[str, Any] = translated | defaults
        more.update(maximize=maximize, bias_correction=bias_correction)
        super().__init__(params, lr, betas, eps, weight_decay, **more)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """MS-AMP leaves zeros by default, so a weight that misses a backward pass still steps."""
        keeps_zeros = set_to_none is None and not self.set_grad_none
        stepped = (p for p in self._parameters() if p.grad is not None)
        self._zeroed = self._zeroed.union(stepped) if keeps_zeros else frozenset()
        super().zero_grad(set_to_none is not False)

    def _update(self) -> None:
        for parameter in self._zeroed:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
        super()._update()

    def load_state_dict(self, state_dict: StateDict) -> None:
        # The optimizer that msamp.initialize replaced shares this list, for its scheduler's sake.
        groups = self.param_groups
        super().load_state_dict(state_dict)
        groups[:] = self.param_groups
        self.param_groups = groups

    def all_reduce_grads(self, model: nn.Module) -> None:
        """Averages the scaled weights' gradients over all ranks, unless DDP has done it."""
        if not isinstance(model, DistributedDataParallel):
            average_gradients(scaling_parameters(model), None)

    def _decouples(self) -> bool:
        return True

    def _format_of(self, name: str, dtype: torch.dtype) -> Any:
        if dtype not in _MOMENT_FORMATS:
            raise ValueError(
                f"{self._name}: expected {name} to be one of {list(_MOMENT_FORMATS)}, got {dtype!r}"
            )
        return _MOMENT_FORMATS[dtype]
