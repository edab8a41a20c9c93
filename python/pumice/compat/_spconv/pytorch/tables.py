"""Layers that make, or take, a list of sparse tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from pumice.compat._spconv.pytorch import functional
from pumice.compat._spconv.pytorch.core import SparseConvTensor
from pumice.compat._spconv.pytorch.modules import SparseModule
from pumice.sparse._internal import shapes_differ


class ConcatTable(SparseModule):
    """Gives the input to each child, and returns the list of their outputs."""

    def add(self, module: nn.Module) -> "ConcatTable":
        self.add_module(str(len(self._modules)), module)
        return self

    def forward(self, input: Any) -> list[Any]:
        return [module(input) for module in self._modules.values() if module is not None]


class JoinTable(SparseModule):
    """Concatenates channels, row by row."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        _check_alike("JoinTable", input, axes=1)
        return input[0].replace_feature(torch.cat([each.features for each in input], 1))


class AddTable(SparseModule):
    """Adds features, row by row."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        _check_alike("AddTable", input, axes=2)
        return sum(input[1:], input[0])


class AddTableMisaligned(SparseModule):
    """Adds features, cell by cell."""

    def forward(self, input: Sequence[SparseConvTensor]) -> SparseConvTensor:
        return functional.sparse_add(*input)


def _check_alike(op: str, tensors: Sequence[SparseConvTensor], axes: int) -> None:
    sizes = [(x.batch_size, list(x.spatial_shape), list(x.features.shape[:axes])) for x in tensors]
    flat = [[batch_size, *shape, *rows] for batch_size, shape, rows in sizes]
    if not flat or any(shapes_differ(each, flat[0]) for each in flat):
        raise ValueError(
            f"{op}: expected tensors that agree in batch size, spatial shape and "
            f"{'rows' if axes == 1 else 'shape of features'}, got {sizes}"
        )
