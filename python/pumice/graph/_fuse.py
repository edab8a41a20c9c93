"""Replaces patterns of nodes by single kernels."""

from collections.abc import Collection, Mapping

from torch import Tensor

from pumice.graph._ir import Node, TensorInfo


def fuse(
    nodes: list[Node],
    constants: Mapping[str, Tensor],
    tensors: Mapping[str, TensorInfo],
    wanted: Collection[str],
    unfused: Collection[str],
) -> list[Node]:
    return nodes
