from typing import Any

from torch import Tensor, nn

from pumice.compat._msamp.common.tensor import ScalingTensor
from pumice.fp8 import ScaledTensor
from pumice.fp8._internal import scaled_parameter


class _AnyScaledParameter(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, ScaledTensor) and isinstance(instance, nn.Parameter)


class ScalingParameter(metaclass=_AnyScaledParameter):
    """A `torch.nn.Parameter` that holds a ScalingTensor's values."""

    def __new__(cls, tensor: Tensor, requires_grad: bool = True) -> Any:
        if isinstance(tensor, ScaledTensor):
            return scaled_parameter(tensor, tensor.format, requires_grad)
        if not isinstance(tensor, ScalingTensor):
            raise TypeError(f"ScalingParameter: expected a ScalingTensor, got {type(tensor)}")
        return nn.Parameter(tensor.as_subclass(Tensor), requires_grad)
