"""The sizes of layers' outputs, and their pairs."""

from collections.abc import Sequence

from torch import Tensor

from pumice.compat._spconv.core import ConvAlgo
from pumice.compat._spconv.pytorch._pairs import pair_lists
from pumice.sparse._internal import (
    Sites,
    Window,
    outside_graph,
    strided_map,
    submanifold_map,
    transposed_map,
)

__all__ = ["ConvAlgo", "get_conv_output_size", "get_deconv_output_size", "get_indice_pairs"]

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


@outside_graph
def get_indice_pairs(
    indices: Tensor,
    batch_size: int,
    spatial_shape: _Sizes,
    algo: ConvAlgo,
    ksize: _Sizes,
    stride: _Sizes,
    padding: _Sizes,
    dilation: _Sizes,
    out_padding: _Sizes,
    subm: bool = False,
    transpose: bool = False,
    num_out_act_bound: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    """A layer's output indices, and what its key holds as `indice_pairs` and `indice_pair_num`.

    As in spconv, `num_out_act_bound` bounds nothing.
    """
    window = Window.of("get_indice_pairs", len(spatial_shape), ksize, stride, padding, dilation)
    sites = Sites.index(indices, spatial_shape, batch_size, allow_duplicates=True)
    if subm:
        return indices, *pair_lists(submanifold_map(sites, window), subm=True)
    if transpose:
        shape = get_deconv_output_size(spatial_shape, *window, out_padding)
        map = transposed_map(sites, window, shape)
    else:
        map = strided_map(sites, window)
    return map.output.copy_of_indices(), *pair_lists(map, subm=False)
