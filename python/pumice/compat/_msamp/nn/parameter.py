from typing import Any

import torch
from torch import Tensor, nn

from pumice._torch import call_without_overrides
from pumice.compat._msamp.common.tensor import ScalingTensor
from pumice.compat._msamp.common.tensor.tensor import Unscaled
from pumice.fp8 import ScaledTensor
from pumice.fp8._internal import layers_by_weight, scaled_parameter


class LayerWeight(Tensor):
    """As in MS-AMP, `F.linear` with a layer's weight does what the layer does."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.linear:
            given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            if (layer := layers_by_weight().get(id(given["weight"]))) is not None:
                return layer._project(given["input"], given.get("bias"))
        return call_without_overrides(func, types, args, kwargs)


class ScaledWeight(LayerWeight, ScaledTensor):  # type: ignore[misc]
    pass


class UnscaledWeight(LayerWeight, Unscaled, nn.Parameter):  # type: ignore[misc]
    pass


class _AnyScaledParameter(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, ScalingTensor) and isinstance(instance, nn.Parameter)


class ScalingParameter(metaclass=_AnyScaledParameter):
    """A `torch.nn.Parameter` that holds a ScalingTensor's values."""

    def __new__(cls, tensor: Tensor, requires_grad: bool = True) -> Any:
        if isinstance(tensor, ScaledTensor):
            return scaled_parameter(tensor, tensor.format, requires_grad)
        if not isinstance(tensor, ScalingTensor):
            raise TypeError(f"ScalingParameter: expected a ScalingTensor, got {type(tensor)}")
        return UnscaledWeight(tensor.as_subclass(Tensor), requires_grad)


def scaling_parameters(model: nn.Module) -> list[Tensor]:
    return [each for each in model.parameters() if isinstance(each, ScalingParameter)]
