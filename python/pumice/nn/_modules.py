"""The modules. They derive from torch's, so code that finds norms by type still finds them."""

from typing import Any

import torch
from torch import Tensor

from pumice.nn import functional


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on Pumice's kernels.

    `norm(input, residual)` returns `input + residual` and its normalization.
    `pumice.nn.functional.layer_norm` describes dtypes and `memory_efficient`.
    """

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)
        self.memory_efficient = memory_efficient

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Any:
        rest = (self.normalized_shape, self.weight, self.bias, self.eps)
        if residual is None:
            return functional.layer_norm(input, *rest, memory_efficient=self.memory_efficient)
        return functional.add_layer_norm(
            input, residual, *rest, memory_efficient=self.memory_efficient
        )


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on Pumice's kernels.

    `norm(x, residual)` returns `x + residual` and its normalization.
    `pumice.nn.functional.layer_norm` describes dtypes and `memory_efficient`.
    """

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)
        self.memory_efficient = memory_efficient

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        rest = (self.normalized_shape, self.weight, self.eps)
        if residual is None:
            return functional.rms_norm(x, *rest, memory_efficient=self.memory_efficient)
        return functional.add_rms_norm(x, residual, *rest, memory_efficient=self.memory_efficient)
