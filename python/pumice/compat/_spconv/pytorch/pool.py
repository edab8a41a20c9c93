"""spconv's pools."""

from typing import Any, ClassVar

from torch import Tensor

from pumice._C import Reduction
from pumice.compat._spconv.core import ConvAlgo
from pumice.compat._spconv.pytorch._layer import WindowLayer
from pumice.compat._spconv.pytorch.core import SparseConvTensor
from pumice.compat._spconv.pytorch.modules import SparseModule
from pumice.sparse._internal import (
    PerAxis,
    outside_graph,
    pool_entries,
    pool_windows,
    pooling_window,
)


class _Pool(WindowLayer):
    _ndim: ClassVar[int]
    _reduction: ClassVar[Reduction]

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: Any = None,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        window = pooling_window(self._op, self._ndim, kernel_size, stride, padding, dilation)
        super().__init__(window, indice_key, False, algo, record_voxel_count, name)

    @outside_graph
    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        map, output = self._plan(input)
        return output.replace_feature(pool_windows(self._op, input.features, map, self._reduction))


class SparseMaxPool(_Pool):
    """Starts from 0 and ignores NaN. Every input that equals the output gets its gradient."""

    _reduction = Reduction.max_or_zero


class SparseAvgPool(_Pool):
    """The mean of the occupied cells."""

    _reduction = Reduction.mean


class _GlobalPool(SparseModule):
    _reduction: ClassVar[Reduction]

    @outside_graph
    def forward(self, input: SparseConvTensor) -> Tensor:
        return pool_entries(type(self).__name__, input.features, input._sites(), self._reduction)


class SparseGlobalMaxPool(_GlobalPool):
    """Unlike the windowed pool, this one does not start from 0."""

    _reduction = Reduction.max


class SparseGlobalAvgPool(_GlobalPool):
    _reduction = Reduction.mean


class SparseMaxPool1d(SparseMaxPool):
    _ndim = 1


class SparseMaxPool2d(SparseMaxPool):
    _ndim = 2


class SparseMaxPool3d(SparseMaxPool):
    _ndim = 3


class SparseMaxPool4d(SparseMaxPool):
    _ndim = 4


class SparseAvgPool1d(SparseAvgPool):
    _ndim = 1


class SparseAvgPool2d(SparseAvgPool):
    _ndim = 2


class SparseAvgPool3d(SparseAvgPool):
    _ndim = 3
