"""Replaces patterns of nodes by single kernels, where no one else needs their inner tensors."""

from collections.abc import Collection, Mapping

from torch import Tensor

from pumice.graph._ir import Node, TensorInfo
from pumice.graph._lower.match import Matcher, NoMatch
from pumice.graph._lower.patterns import PATTERNS
from pumice.graph._ops import FUSED


def fuse(
    nodes: list[Node],
    constants: Mapping[str, Tensor],
    tensors: Mapping[str, TensorInfo],
    wanted: Collection[str],
    unfused: Collection[str],
) -> list[Node]:
    matcher = Matcher(nodes, constants, tensors)
    position = {node: index for index, node in enumerate(nodes)}
    wanted, unfused = set(wanted), set(unfused)
    absorbed: set[Node] = set()

    def fuse_at(last: Node) -> Node:
        for pattern in PATTERNS.get(last.op_type, ()) if not last.domain else ():
            matcher.members = []
            try:
                op_type, inputs, attributes = pattern(matcher, last.outputs[0])
            except NoMatch:
                continue
            members = sorted(set(matcher.members), key=position.__getitem__)
            inner = {name for node in members[:-1] for name in node.outputs if name}
            is_closed = all(node in members for name in inner for node, _ in matcher.readers[name])
            if (
                is_closed
                and inner.isdisjoint([*wanted, *inputs])
                and unfused.isdisjoint([*inner, *last.outputs])
                and all(node.annotations == last.annotations for node in members)
            ):
                absorbed.update(members)
                return Node(
                    op_type,
                    tuple(inputs),
                    last.outputs,
                    attributes | last.annotations,
                    last.name,
                    FUSED,
                    fused=tuple(members),
                )
        return last

    # Going backwards finds the longest form of a pattern first.
    return [fuse_at(node) for node in reversed(nodes) if node not in absorbed][::-1]
