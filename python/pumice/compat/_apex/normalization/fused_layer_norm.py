"""apex's Fused norms, whose output has the input's dtype, and Mixed ones, with the weight's."""

import numbers
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from pumice.compat._apex._norm import apex_norm, as_function_class

Shape = Sequence[int]


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return apex_norm(input, None, None, normalized_shape, eps, memory_efficient, centered=True)


def fused_rms_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return apex_norm(input, None, None, normalized_shape, eps, memory_efficient, centered=False)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return apex_norm(input, weight, bias, normalized_shape, eps, memory_efficient, centered=True)


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return apex_norm(input, weight, None, normalized_shape, eps, memory_efficient, centered=False)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return apex_norm(
        input,
        weight,
        bias,
        normalized_shape,
        eps,
        memory_efficient,
        centered=True,
        like_weight=True,
    )


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return apex_norm(
        input,
        weight,
        None,
        normalized_shape,
        eps,
        memory_efficient,
        centered=False,
        like_weight=True,
    )


def manual_rms_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None, eps: float
) -> Tensor:
    return apex_norm(
        input, weight, None, normalized_shape, eps, False, centered=False, like_weight=True
    )


FusedLayerNormFunction = as_function_class(fused_layer_norm)
FusedRMSNormFunction = as_function_class(fused_rms_norm)
FusedLayerNormAffineFunction = as_function_class(fused_layer_norm_affine)
FusedRMSNormAffineFunction = as_function_class(fused_rms_norm_affine)
FusedLayerNormAffineMixedDtypesFunction = as_function_class(mixed_dtype_fused_layer_norm_affine)
FusedRMSNormAffineMixedDtypesFunction = as_function_class(mixed_dtype_fused_rms_norm_affine)


class _Fused(torch.nn.Module):
    _CENTERED: ClassVar[bool]
    _LIKE_WEIGHT: ClassVar[bool] = False
    weight: torch.nn.Parameter | None
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        normalized_shape: int | Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__()
        is_size = isinstance(normalized_shape, numbers.Integral)
        sizes: Any = [normalized_shape] if is_size else normalized_shape
        self.normalized_shape = torch.Size(sizes)
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.memory_efficient = memory_efficient
        for name in ("weight", "bias") if self._CENTERED else ("weight",):
            values = torch.empty(self.normalized_shape)
            self.register_parameter(
                name, torch.nn.Parameter(values) if elementwise_affine else None
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            torch.nn.init.ones_(self.weight)
        if self._CENTERED and self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return apex_norm(
            input,
            self.weight,
            self.bias if self._CENTERED else None,
            self.normalized_shape,
            self.eps,
            self.memory_efficient,
            centered=self._CENTERED,
            like_weight=self._LIKE_WEIGHT,
        )

    def extra_repr(self) -> str:
        affine = self.elementwise_affine
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={affine}"


class _Mixed(_Fused):
    _LIKE_WEIGHT = True

    def __init__(
        self,
        normalized_shape: int | Shape,
        eps: float = 1e-5,
        *,
        memory_efficient: bool = False,
        elementwise_affine: bool = True,
    ) -> None:
        if not elementwise_affine:
            raise RuntimeError(
                f"{type(self).__name__}: elementwise_affine=False is not supported, "
                "since the output takes the weight's dtype"
            )
        super().__init__(normalized_shape, eps, True, memory_efficient)


class FusedLayerNorm(_Fused):
    _CENTERED = True


class FusedRMSNorm(_Fused):
    _CENTERED = False


class MixedFusedLayerNorm(_Mixed, FusedLayerNorm):
    pass


class MixedFusedRMSNorm(_Mixed, FusedRMSNorm):
    pass
