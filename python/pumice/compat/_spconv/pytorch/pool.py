"""spconv's pools."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from pumice._C import Reduction
from pumice._torch import warn
from pumice.compat._spconv.core import ConvAlgo
from pumice.compat._spconv.pytorch._layer import WindowLayer
from pumice.compat._spconv.pytorch.core import SparseConvTensor
from pumice.compat._spconv.pytorch.modules import SparseModule
from pumice.sparse._internal import (
    NeighbourMap,
    PerAxis,
    pool_entries,
    pool_windows,
    pooling_window,
)


class _Pool(WindowLayer):
    _reduction: ClassVar[Reduction]

    def __init__(
        self,
        ndim: int,
        kernel_size: PerAxis = 3,
        stride: PerAxis | None = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        indice_key: Any = None,
        subm: bool = False,
        algo: ConvAlgo | None = None,
        record_voxel_count: bool = False,
        name: str | None = None,
    ) -> None:
        if subm:
            raise ValueError(f"{self._op}: Pumice's adapter for spconv does not provide subm=True")
        window = pooling_window(self._op, ndim, kernel_size, stride, padding, dilation)
        super().__init__(window, indice_key, False, algo, record_voxel_count, name)

    def forward(self, input: SparseConvTensor) -> SparseConvTensor:
        map, output = self._plan(input)
        return output.replace_feature(self._pool(input.features, map))

    def _pool(self, features: Tensor, map: NeighbourMap) -> Tensor:
        return pool_windows(self._op, features, map, self._reduction)


class _OfFixedRank(_Pool):
    _ndim: ClassVar[int]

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
        super().__init__(
            self._ndim, kernel_size, stride, padding, dilation, indice_key, False, algo,
            record_voxel_count, name,
        )  # fmt: skip


class SparseMaxPool(_Pool):
    """Starts from 0 and ignores NaN. Every input that equals the output gets its gradient."""

    _reduction = Reduction.max_or_zero


class SparseAvgPool(_Pool):
    """The mean of the occupied cells. Its gradient is multiplied by their count, not divided."""

    _reduction = Reduction.mean

    def _pool(self, features: Tensor, map: NeighbourMap) -> Tensor:
        means = super()._pool(features, map)
        if means.requires_grad:
            warn(
                "SparseAvgPool: as in spconv, the gradient is multiplied by each window's count "
                f"of cells; pumice.sparse.AvgPool{self.ndim}d has the true gradient",
            )
            ones = features.new_ones((features.shape[0], 1), dtype=torch.float32)
            counts = pool_windows(self._op, ones, map, Reduction.sum)
            means = _ScaleGradient.apply(means, counts.square())
        return means


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, factors: Tensor) -> Tensor:
        ctx.save_for_backward(factors)
        return rows.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return (grad * ctx.saved_tensors[0]).to(grad.dtype), None


class _GlobalPool(SparseModule):
    _reduction: ClassVar[Reduction]

    def forward(self, input: SparseConvTensor) -> Tensor:
        return pool_entries(type(self).__name__, input.features, input._sites(), self._reduction)


class SparseGlobalMaxPool(_GlobalPool):
    """Unlike the windowed pool, this one does not start from 0."""

    _reduction = Reduction.max


class SparseGlobalAvgPool(_GlobalPool):
    """Of shape [batch_size]: the mean of the first channel alone."""

    _reduction = Reduction.mean

    def forward(self, input: SparseConvTensor) -> Tensor:
        if input.features.shape[-1] > 1:
            warn(
                "SparseGlobalAvgPool: as in spconv, only the first channel is kept; "
                "pumice.sparse.GlobalAvgPool keeps them all",
            )
        return super().forward(input.replace_feature(input.features[:, :1]))[:, 0]


class SparseMaxPool1d(_OfFixedRank, SparseMaxPool):
    _ndim = 1


class SparseMaxPool2d(_OfFixedRank, SparseMaxPool):
    _ndim = 2


class SparseMaxPool3d(_OfFixedRank, SparseMaxPool):
    _ndim = 3


class SparseMaxPool4d(_OfFixedRank, SparseMaxPool):
    _ndim = 4


class SparseAvgPool1d(_OfFixedRank, SparseAvgPool):
    _ndim = 1


class SparseAvgPool2d(_OfFixedRank, SparseAvgPool):
    _ndim = 2


class SparseAvgPool3d(_OfFixedRank, SparseAvgPool):
    _ndim = 3
