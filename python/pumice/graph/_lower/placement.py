"""Chooses the nodes that run on the host, so that a shape is never fetched from the device."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from pumice.graph._ir import Node
from pumice.graph._ops import definition

SMALL_ELEMENTS = 64
# On a few numbers, these are cheaper on the host than a launch.
_BOOKKEEPING = (
    *("Identity", "Cast", "Gather", "Slice", "Concat", "Squeeze", "Unsqueeze", "Reshape"),
    *("Add", "Sub", "Mul", "Div", "Sqrt", "Pow", "Reciprocal"),
)


def measures(node: Node) -> bool:
    """Whether the node reads nothing of its input but the shape."""
    return node.is_a("Shape", "Size")


def follow_from_shapes(nodes: Sequence[Node], constants: Mapping[str, Tensor]) -> set[str]:
    """The tensors that the host can compute by itself."""
    known = {"", *constants}
    for node in nodes:
        if measures(node) or (definition(node).folds and known.issuperset(node.inputs)):
            known.update(node.outputs)
    return known


def host_nodes(nodes: Sequence[Node], constants: Mapping[str, Tensor]) -> set[Node]:
    computable = follow_from_shapes(nodes, constants) - {""}
    chosen = set()
    wanted: set[str] = set()
    for node in reversed(nodes):
        if measures(node):
            chosen.add(node)
        elif any(name in wanted and name in computable for name in node.outputs):
            chosen.add(node)
            wanted.update(node.inputs)
        else:
            reads_on_host = definition(node).reads_on_host
            wanted.update(name for slot, name in enumerate(node.inputs) if reads_on_host(slot))

    small = {"", *(name for name, each in constants.items() if each.numel() <= SMALL_ELEMENTS)}
    for node in nodes:
        if measures(node) or (node.is_a(*_BOOKKEEPING) and small.issuperset(node.inputs)):
            chosen.add(node)
            small.update(node.outputs)
    return chosen
