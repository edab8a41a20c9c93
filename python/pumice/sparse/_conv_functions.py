"""The four kinds of convolution, with torch's weight layouts."""

from torch import Tensor

from pumice.sparse import _maps
from pumice.sparse._convolve import check_groups, convolve, convolve_groups
from pumice.sparse._maps import Algorithm, NeighbourMap
from pumice.sparse._tensor import SparseTensor
from pumice.sparse._window import PerAxis, Window, per_axis


def submanifold_conv(
    input: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    dilation: PerAxis = 1,
    groups: int = 1,
    algorithm: Algorithm | None = None,
) -> SparseTensor:
    """A convolution with "same" padding, at the input's cells only and in their order.

    `weight` is [out_channels, in_channels / groups, *kernel_size], with odd sizes.
    """
    window = _window("submanifold_conv", input, weight, 1, 0, dilation)
    map = _maps.submanifold_map(input._sites(), window)
    return input._with_result(
        convolve(input.features, weight.movedim(1, -1), bias, map, groups, algorithm)
    )


def conv(
    input: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    algorithm: Algorithm | None = None,
) -> SparseTensor:
    """A convolution at every cell whose window holds an input. The rows come out sorted.

    `weight` is [out_channels, in_channels / groups, *kernel_size].
    """
    window = _window("conv", input, weight, stride, padding, dilation)
    map = _maps.strided_map(input._sites(), window)
    features = convolve(input.features, weight.movedim(1, -1), bias, map, groups, algorithm)
    return SparseTensor._on(map.output, features)


def conv_transpose(
    input: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    algorithm: Algorithm | None = None,
) -> SparseTensor:
    """A transposed convolution at every cell that an input reaches. The rows come out sorted.

    `weight` is [in_channels, out_channels / groups, *kernel_size].
    """
    window = _window("conv_transpose", input, weight, stride, padding, dilation)
    extra = check_output_padding("conv_transpose", output_padding, window)
    shape = [n + e for n, e in zip(window.fine_shape(input.spatial_shape), extra, strict=True)]
    map = _maps.transposed_map(input._sites(), window, shape)
    return SparseTensor._on(map.output, _transposed(input, weight, bias, map, groups, algorithm))


def inverse_conv(
    input: SparseTensor,
    like: SparseTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    algorithm: Algorithm | None = None,
) -> SparseTensor:
    """A transposed convolution at the cells of `like` only, and in their order.

    `like` is what went into the convolution or pool with the same window on the way down.
    `weight` is [in_channels, out_channels / groups, *kernel_size].
    """
    window = _window("inverse_conv", input, weight, stride, padding, dilation)
    check_sparse("inverse_conv", "like", like, len(window.kernel))
    map = _maps.inverse_map(input._sites(), like._sites(), window)
    return like._with_result(_transposed(input, weight, bias, map, groups, algorithm))


def check_output_padding(op: str, output_padding: PerAxis, window: Window) -> tuple[int, ...]:
    extra = per_axis(op, "output_padding", output_padding, len(window.kernel), least=0)
    if any(e >= max(s, d) for e, s, d in zip(extra, window.stride, window.dilation, strict=True)):
        raise ValueError(
            f"{op}: expected output_padding to be less than the stride or the dilation, "
            f"got {list(extra)}"
        )
    return extra


def check_sparse(op: str, name: str, tensor: object, dimensions: int) -> None:
    if not isinstance(tensor, SparseTensor):
        raise TypeError(f"{op}: expected {name} to be a SparseTensor, got {type(tensor).__name__}")
    if len(tensor.spatial_shape) != dimensions:
        raise ValueError(
            f"{op}: expected {name} to have the weight's {dimensions} spatial axes, "
            f"got spatial_shape {list(tensor.spatial_shape)}"
        )


def _window(
    op: str,
    input: SparseTensor,
    weight: Tensor,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
) -> Window:
    check_sparse(op, "input", input, max(weight.ndim - 2, 0))
    return Window.of(op, weight.ndim - 2, weight.shape[2:], stride, padding, dilation)


def _transposed(
    input: SparseTensor,
    weight: Tensor,
    bias: Tensor | None,
    map: NeighbourMap,
    groups: int,
    algorithm: Algorithm | None,
) -> Tensor:
    check_groups("sparse_conv", groups, weight.shape[0])
    grouped = weight.flatten(2).unflatten(0, (groups, -1)).movedim(1, -1)
    return convolve_groups(input.features, grouped, bias, map, algorithm)
