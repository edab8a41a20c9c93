"""A neighbour map in the form of spconv's pair lists."""

import torch
from torch import Tensor

from pumice.sparse._internal import NeighbourMap


def pair_lists(map: NeighbourMap, subm: bool) -> tuple[Tensor, Tensor]:
    """The pairs, and each tap's count of them. Both are int32.

    The pairs are [2, taps, input rows]: each tap's input rows and its output rows, padded with -1.
    As in spconv, a submanifold layer counts only the taps before the centre, which the later ones
    mirror.
    """
    targets = map.targets()
    is_unpaired, order = (targets < 0).sort(dim=1, stable=True)
    pairs = torch.stack([order.int().masked_fill(is_unpaired, -1), targets.gather(1, order)])
    counts = (~is_unpaired).sum(1, dtype=torch.int32)
    if subm:
        centre = len(targets) // 2
        pairs = torch.cat([pairs[:, : centre + 1], pairs[:, :centre].flip(0, 1)], 1)
        counts = torch.cat([counts[:centre], counts.new_zeros(centre + 1)])
    return pairs, counts
