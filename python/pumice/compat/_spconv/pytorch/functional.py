"""Sums of tensors whose cells differ."""

from typing import cast

import torch

from pumice._tracing import refuse_tracing
from pumice.compat._spconv.pytorch.core import SparseConvTensor
from pumice.sparse import SparseTensor
from pumice.sparse._internal import Sites, outside_graph


@outside_graph
def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """Has the cells of all the tensors, sorted.

    If the longest tensor has them all, its order and its keys stay, so that inverse layers work.
    """
    refuse_tracing("sparse_add")
    grids = [(x.batch_size, list(x.spatial_shape), x.features.shape[1]) for x in tens]
    if not grids or any(each != grids[0] for each in grids):
        raise ValueError(
            "sparse_add: expected tensors that agree in batch size, spatial shape and channels, "
            f"got {grids}"
        )
    terms = sorted(tens, key=lambda x: -len(x.indices))
    longest = terms[0]
    total = SparseTensor(
        torch.cat([x.features for x in terms]),
        torch.cat([x._sites().indices for x in terms]),
        longest.spatial_shape,
        longest.batch_size,
        duplicates="sum",
    )
    sites, own = cast(Sites, total._sites()), cast(Sites, longest._sites())
    if len(total.features) == len(longest.features) and not own.duplicates:
        return longest.replace_feature(total.features)
    if sites.order is None:
        return SparseConvTensor._on(sites, total.features)
    ascending = Sites.from_keys(sites.keys, sites.spatial_shape, sites.batch_size)
    return SparseConvTensor._on(ascending, total.features[sites.order])


sparse_add_hash_based = sparse_add
