"""The sizes of layers' outputs."""

from collections.abc import Sequence

from pumice.compat._spconv.core import ConvAlgo
from pumice.sparse._internal import Window

__all__ = ["ConvAlgo", "get_conv_output_size", "get_deconv_output_size"]

_Sizes = Sequence[int]


def get_conv_output_size(
    input_size: _Sizes, kernel_size: _Sizes, stride: _Sizes, padding: _Sizes, dilation: _Sizes
) -> list[int]:
    op = "get_conv_output_size"
    window = Window.of(op, len(input_size), kernel_size, stride, padding, dilation)
    return list(window.coarse_shape(input_size))


def get_deconv_output_size(
    input_size: _Sizes,
    kernel_size: _Sizes,
    stride: _Sizes,
    padding: _Sizes,
    dilation: _Sizes,
    output_padding: _Sizes,
) -> list[int]:
    """Unlike torch's rule, spconv's leaves the dilation out."""
    window = Window.of("get_deconv_output_size", len(input_size), kernel_size, stride, padding)
    sizes = window.fine_shape(input_size)
    return [size + extra for size, extra in zip(sizes, output_padding, strict=True)]
