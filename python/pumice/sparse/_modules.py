"""Convolution layers and their containers. Their state dicts are those of torch's dense layers."""

import math
from typing import Any, ClassVar

import torch
from torch import nn

from pumice.sparse import _conv_functions as functions
from pumice.sparse._convolve import check_groups
from pumice.sparse._fusion import Step, run_steps
from pumice.sparse._maps import Algorithm, check_algorithm
from pumice.sparse._plain import declare_plain, role_of, with_subclasses
from pumice.sparse._tensor import SparseTensor
from pumice.sparse._window import PerAxis, Window


class Sequential(nn.Sequential):
    """`torch.nn.Sequential` for sparse layers, with the same results and state dict.

    It sees through nested containers, and so saves memory where a convolution and a BatchNorm1d
    in a `Pointwise` follow each other.
    """

    def forward(self, input: Any) -> Any:
        return run_steps(_steps(self), input, _call, SparseTensor.with_features)


class Pointwise(nn.Sequential):
    """Runs ordinary modules on a sparse tensor's features. It fuses BatchNorm1d and ReLU."""

    def forward(self, input: SparseTensor) -> SparseTensor:
        features = run_steps(_steps(self), input.features, _call, None)
        return input.with_features(features)


def _steps(container: nn.Sequential) -> list[Step]:
    steps = []
    for module in container:
        role = role_of(module)
        if role != "container" or not isinstance(module, nn.Sequential):
            steps.append(Step(module, role, False))
        elif not isinstance(module, Pointwise):
            steps += _steps(module)
        elif all(role_of(each) in ("batch_norm", "relu") for each in module):
            steps += [Step(each, role_of(each), True) for each in module]
        else:  # Other modules may pass anything among themselves, not only features.
            steps.append(Step(module, role, False))
    return steps


def _call(step: Step, input: Any) -> Any:
    if step.takes_features:
        return input.with_features(step.module(input.features))
    return step.module(input)


class _Convolution(nn.Module):
    _dimensions: ClassVar[int]
    _transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        algorithm: Algorithm | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        op = type(self).__name__
        if min(in_channels, out_channels) < 1:
            raise ValueError(
                f"{op}: expected positive channel counts, got {in_channels} and {out_channels}"
            )
        check_groups(op, groups, in_channels, out_channels)
        check_algorithm(op, algorithm)
        window = Window.of(op, self._dimensions, kernel_size, stride, padding, dilation)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride, self.padding, self.dilation = window
        self.groups = groups
        self.algorithm = algorithm

        first, second = out_channels, in_channels
        if self._transposed:
            first, second = second, first
        like = torch.empty(0, device=device, dtype=dtype)
        self.weight = nn.Parameter(like.new_empty((first, second // groups, *window.kernel)))
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", nn.Parameter(like.new_empty(out_channels)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws what torch's dense layer would."""
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        for parameter in self.weight, self.bias:
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        usual = {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1}
        words = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"]
        for name, value in usual.items():
            if any(each != value for each in getattr(self, name, ())):
                words.append(f"{name}={getattr(self, name)}")
        if self.groups != 1:
            words.append(f"groups={self.groups}")
        if self.bias is None:
            words.append("bias=False")
        if self.algorithm is not None:
            words.append(f"algorithm={self.algorithm!r}")
        return ", ".join(words)

    def _window(self) -> Window:
        return Window(self.kernel_size, self.stride, self.padding, self.dilation)


class _SubmanifoldConv(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        *,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        algorithm: Algorithm | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, 1, 0, dilation, groups, bias,
            algorithm=algorithm, device=device, dtype=dtype,
        )  # fmt: skip
        self._window().centred(type(self).__name__)

    def forward(self, input: SparseTensor) -> SparseTensor:
        return functions.submanifold_conv(
            input, self.weight, self.bias,
            dilation=self.dilation, groups=self.groups, algorithm=self.algorithm,
        )  # fmt: skip


class _Conv(_Convolution):
    def forward(self, input: SparseTensor) -> SparseTensor:
        return functions.conv(
            input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups,
            algorithm=self.algorithm,
        )  # fmt: skip


class _ConvTranspose(_Convolution):
    _transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        *,
        algorithm: Algorithm | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias,
            algorithm=algorithm, device=device, dtype=dtype,
        )  # fmt: skip
        self.output_padding = functions.check_output_padding(
            type(self).__name__, output_padding, self._window()
        )

    def forward(self, input: SparseTensor) -> SparseTensor:
        return functions.conv_transpose(
            input, self.weight, self.bias, self.stride, self.padding, self.output_padding,
            self.groups, self.dilation, algorithm=self.algorithm,
        )  # fmt: skip


class _InverseConv(_Convolution):
    _transposed = True

    def forward(self, input: SparseTensor, like: SparseTensor) -> SparseTensor:
        return functions.inverse_conv(
            input, like, self.weight, self.bias, self.stride, self.padding, self.dilation,
            self.groups, algorithm=self.algorithm,
        )  # fmt: skip


class SubmanifoldConv1d(_SubmanifoldConv):
    """A 1-D convolution at the input's cells only, in their order."""

    _dimensions = 1


class SubmanifoldConv2d(_SubmanifoldConv):
    """A 2-D convolution at the input's cells only, in their order."""

    _dimensions = 2


class SubmanifoldConv3d(_SubmanifoldConv):
    """A 3-D convolution at the input's cells only, in their order."""

    _dimensions = 3


class SubmanifoldConv4d(_SubmanifoldConv):
    """A 4-D convolution at the input's cells only, in their order."""

    _dimensions = 4


class Conv1d(_Conv):
    """A 1-D convolution at every cell whose window holds an input."""

    _dimensions = 1


class Conv2d(_Conv):
    """A 2-D convolution at every cell whose window holds an input."""

    _dimensions = 2


class Conv3d(_Conv):
    """A 3-D convolution at every cell whose window holds an input."""

    _dimensions = 3


class Conv4d(_Conv):
    """A 4-D convolution at every cell whose window holds an input."""

    _dimensions = 4


class ConvTranspose1d(_ConvTranspose):
    """A 1-D transposed convolution at every cell that an input reaches."""

    _dimensions = 1


class ConvTranspose2d(_ConvTranspose):
    """A 2-D transposed convolution at every cell that an input reaches."""

    _dimensions = 2


class ConvTranspose3d(_ConvTranspose):
    """A 3-D transposed convolution at every cell that an input reaches."""

    _dimensions = 3


class ConvTranspose4d(_ConvTranspose):
    """A 4-D transposed convolution at every cell that an input reaches."""

    _dimensions = 4


class InverseConv1d(_InverseConv):
    """A 1-D transposed convolution back to given cells: call it as `layer(input, like)`."""

    _dimensions = 1


class InverseConv2d(_InverseConv):
    """A 2-D transposed convolution back to given cells: call it as `layer(input, like)`."""

    _dimensions = 2


class InverseConv3d(_InverseConv):
    """A 3-D transposed convolution back to given cells: call it as `layer(input, like)`."""

    _dimensions = 3


class InverseConv4d(_InverseConv):
    """A 4-D transposed convolution back to given cells: call it as `layer(input, like)`."""

    _dimensions = 4


declare_plain("container", Sequential, Pointwise)
declare_plain("convolution", *with_subclasses(_Convolution))
