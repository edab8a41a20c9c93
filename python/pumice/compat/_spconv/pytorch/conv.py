"""spconv's convolutions. Every weight is [out_channels, *kernel_size, in_channels]."""

import math
import os
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pumice._torch import warn
from pumice.compat._spconv import constants
from pumice.compat._spconv.core import ConvAlgo
from pumice.compat._spconv.pytorch import ops
from pumice.compat._spconv.pytorch._layer import WindowLayer
from pumice.compat._spconv.pytorch.core import SparseConvTensor
from pumice.sparse._internal import (
    Algorithm,
    AnySites,
    NeighbourMap,
    PerAxis,
    Sites,
    Spread,
    Window,
    check_layout,
    convolve,
    declare_plain,
    in_current_layout,
    per_axis,
    repeat_rows,
    transposed_map,
    way_back,
    with_subclasses,
)

_ALGORITHMS: dict[ConvAlgo | None, Algorithm | None] = {
    None: None,
    ConvAlgo.Native: "pair_lists",
    ConvAlgo.MaskImplicitGemm: "implicit_gemm",
    ConvAlgo.MaskSplitImplicitGemm: "split_implicit_gemm",
}
_LAYOUT_VARIABLE = "SPCONV_SAVED_WEIGHT_LAYOUT"


class SparseConvolution(WindowLayer):
    """Sums are float32 whatever `fp32_accum` says, and every algorithm takes any kernel size."""

    _is_convolution = True

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        subm: bool = False,
        output_padding: PerAxis = 0,
        transposed: bool = False,
        inverse: bool = False,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        *,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        op = type(self).__name__
        window = Window.of(op, ndim, kernel_size, stride, padding, dilation)
        super().__init__(window, indice_key, subm, algo, record_voxel_count and not inverse, name)
        if groups != 1:
            raise ValueError(
                f"{op}: expected groups to be 1, got {groups}; pumice.sparse has groups"
            )
        if min(in_channels, out_channels) < 1:
            raise ValueError(
                f"{op}: expected positive channel counts, got {in_channels} and {out_channels}"
            )
        self.conv1x1 = window.taps == 1 and (subm or max(window.stride) == 1)
        if self.conv1x1 and not subm and any(window.padding):
            raise ValueError(
                f"{op}: expected padding to be 0 where kernel_size and stride are 1, got {padding}"
            )
        if subm and max(window.stride) > 1:
            warnings.warn(
                f"{op}: stride has no effect on a submanifold layer, as in spconv; "
                f"pumice.sparse.Conv{ndim}d honours it",
                stacklevel=3,
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.output_padding = list(per_axis(op, "output_padding", output_padding, ndim, least=0))
        self.transposed, self.inverse = transposed, inverse
        self.fp32_accum = fp32_accum

        like = torch.empty(0, device=device, dtype=dtype)
        self.weight_shape = [out_channels, *window.kernel, in_channels]
        self.weight = nn.Parameter(like.new_empty(self.weight_shape))
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", nn.Parameter(like.new_empty(out_channels)) if bias else None
        )
        self.reset_parameters()
        self.register_load_state_dict_pre_hook(_convert_saved_weight)

    def reset_parameters(self) -> None:
        bound = (self.in_channels * math.prod(self.kernel_size)) ** -0.5
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def is_inverseable(self) -> bool:
        return self.indice_key is not None and not self.subm

    def extra_repr(self) -> str:
        channels = f"{self.in_channels}, {self.out_channels}"
        return f"{channels}, {super().extra_repr()}, bias={self.bias is not None}"

    def forward(
        self, input: SparseConvTensor, add_input: SparseConvTensor | None = None
    ) -> SparseConvTensor:
        if self.conv1x1:
            sites = self._check(input)
            output, features = input.shadow_copy(), self._pointwise(input.features)
            output.indices = sites.hand_on(input.indices)
            if add_input is not None:
                add_input = None
                warn(
                    f"{self._op}: add_input has no effect where kernel_size is 1, as in spconv; "
                    "add it to the layer's output",
                )
        else:
            map, output = self._plan_inverse(input) if self.inverse else self._plan(input)
            algorithm = _ALGORITHMS[input.force_algo or self.algo]
            features = convolve(
                input.features,
                self.weight,
                self.bias,
                map,
                1,
                algorithm,
                constants.SPCONV_ALLOW_TF32,
            )
            if not map.is_recorded() and isinstance(map.output, Sites) and map.output.duplicates:
                # Pointcept mixes scenes without merging cells, and every row enters its loss.
                features = repeat_rows(features, map.output.first_rows())
        output = output.replace_feature(features)
        return output if add_input is None else output + add_input

    def _pointwise(self, features: Tensor) -> Tensor:
        if features.shape[1] != self.in_channels:
            raise ValueError(
                f"{self._op}: expected features to have {self.in_channels} channels, "
                f"got {features.shape[1]}"
            )
        # spconv reads this weight's memory as [in, out], and its checkpoints were trained so.
        weight = self.weight.reshape(self.in_channels, self.out_channels)
        return nn.functional.linear(features, weight.T, self.bias)

    def _spread_of(self, shape: Sequence[int]) -> Spread | None:
        if self.conv1x1 or self.inverse:
            return None
        if self.subm or not self.transposed:
            return super()._spread_of(shape)
        return Spread.of(self._window(), True, self._transposed_shape(shape))

    def _new_map(self, sites: AnySites) -> NeighbourMap:
        if self.subm or not self.transposed:
            return super()._new_map(sites)
        return transposed_map(sites, self._window(), self._transposed_shape(sites.spatial_shape))

    def _transposed_shape(self, shape: Sequence[int]) -> list[int]:
        return ops.get_deconv_output_size(shape, *self._window(), self.output_padding)

    def _plan_inverse(self, input: SparseConvTensor) -> tuple[NeighbourMap, SparseConvTensor]:
        sites = self._check(input)
        known = input.find_indice_pair(self.indice_key)
        if known is None or known.is_subm:
            keys = [key for key, entry in input.indice_dict.items() if not entry.is_subm]
            raise ValueError(
                f"{self._op}: expected indice_key to name an earlier strided convolution or pool, "
                f"one of {keys}, got {self.indice_key!r}"
            )
        known._check_unedited(self._op)
        self._expect("kernel_size", self.kernel_size, known.ksize)
        self._expect("spatial_shape", list(sites.spatial_shape), known.out_spatial_shape)
        self._expect("the row count", sites.rows, known._map.output.rows)
        map = way_back(
            known._map,
            sites,
            f"{self._op}: expected the indices that the layer with indice_key "
            f"{self.indice_key!r} gave, in its order, got others",
        )
        return map, input._after(map, None, None)


def _convert_saved_weight(
    layer: SparseConvolution, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    layout, key = os.environ.get(_LAYOUT_VARIABLE), f"{prefix}weight"
    if layout and key in state:
        check_layout(layer._op, _LAYOUT_VARIABLE, layout)
        state[key] = in_current_layout(key, state[key], layout, layer.weight.shape, layer.conv1x1)


class _SubMConv(SparseConvolution):
    """Stride and padding are kept as attributes, and have no effect."""

    _ndim: ClassVar[int]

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
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            self._ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups,
            bias, subm=True, indice_key=indice_key, algo=algo, fp32_accum=fp32_accum, name=name,
        )  # fmt: skip


class _Conv(SparseConvolution):
    _ndim: ClassVar[int]
    _transposes: ClassVar[bool] = False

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
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        record_voxel_count: bool = False,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            self._ndim, in_channels, out_channels, kernel_size, stride, padding, dilation, groups,
            bias, transposed=self._transposes, indice_key=indice_key, algo=algo,
            fp32_accum=fp32_accum, record_voxel_count=record_voxel_count, name=name,
        )  # fmt: skip


class _ConvTranspose(_Conv):
    _transposes = True


class _InverseConv(SparseConvolution):
    _ndim: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        indice_key: Any,
        bias: bool = True,
        algo: ConvAlgo | None = None,
        fp32_accum: bool | None = None,
        large_kernel_fast_algo: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            self._ndim, in_channels, out_channels, kernel_size, bias=bias, inverse=True,
            indice_key=indice_key, algo=algo, fp32_accum=fp32_accum, name=name,
        )  # fmt: skip


class SubMConv1d(_SubMConv):
    _ndim = 1


class SubMConv2d(_SubMConv):
    _ndim = 2


class SubMConv3d(_SubMConv):
    _ndim = 3


class SubMConv4d(_SubMConv):
    _ndim = 4


class SparseConv1d(_Conv):
    _ndim = 1


class SparseConv2d(_Conv):
    _ndim = 2


class SparseConv3d(_Conv):
    _ndim = 3


class SparseConv4d(_Conv):
    _ndim = 4


class SparseConvTranspose1d(_ConvTranspose):
    _ndim = 1


class SparseConvTranspose2d(_ConvTranspose):
    _ndim = 2


class SparseConvTranspose3d(_ConvTranspose):
    _ndim = 3


class SparseConvTranspose4d(_ConvTranspose):
    _ndim = 4


class SparseInverseConv1d(_InverseConv):
    _ndim = 1


class SparseInverseConv2d(_InverseConv):
    _ndim = 2


class SparseInverseConv3d(_InverseConv):
    _ndim = 3


class SparseInverseConv4d(_InverseConv):
    _ndim = 4


declare_plain("convolution", *with_subclasses(SparseConvolution))
