"""Finds the copies that an exporter made of one weight, so that they go on training as one."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from pumice.graph._ir import Node
from pumice.graph._load.merges import module_of
from pumice.graph._load.provenance import Provenance
from pumice.graph._load.read import Parsed


@dataclass(frozen=True)
class Tie:
    """An initializer that is a copy of the matrix `source`."""

    source: str
    transposed: bool

    def of(self, table: Tensor) -> Tensor:
        return table.T if self.transposed else table


def aliases(nodes: list[Node], stored: dict[str, Tensor]) -> dict[str, str]:
    """The tensors that Identity makes of stored ones, each with its origin."""
    origins: dict[str, str] = {}
    for node in nodes:
        if node.is_a("Identity") and (node.inputs[0] in stored or node.inputs[0] in origins):
            origins[node.outputs[0]] = origins.get(node.inputs[0], node.inputs[0])
    return origins


def tie_copies(parsed: Parsed, provenance: Provenance) -> dict[str, Tie]:
    """Computes each copy from its source instead."""
    nodes, stored = parsed.graph.nodes, parsed.stored
    calls = {
        name: provenance.call(node) for node in parsed.hollow.graph.node for name in node.input
    }

    def matrices(slot: int, *op_types: str) -> list[str]:
        names = dict.fromkeys(node.inputs[slot] for node in nodes if node.is_a(*op_types))
        return [name for name in names if name in stored and _is_distinctive(stored[name])]

    def is_copy(name: str, tie: Tie) -> bool:
        ours, theirs = provenance.sources(name), provenance.sources(tie.source)
        if ours is not None and theirs is not None:
            return bool(ours) and ours == theirs
        if tie.source in tables:
            return True
        if not provenance.from_torch or provenance.has_own_name(name):
            return False
        call, first = calls.get(name), calls.get(tie.source)
        if not tie.transposed:
            return call is not None and call != first and module_of(call, [first]) == first
        if torch.equal(stored[name], stored[tie.source]):
            return False
        parsed.findings.guesses[tie.source] = f"taken to serve as {name!r} too, its transpose"
        return True

    tables, ties = matrices(0, "Gather"), {}
    # By the corners, which a transpose keeps.
    sources: dict[tuple[float, float], list[str]] = defaultdict(list)
    products = sorted(matrices(1, "MatMul", "Gemm"), key=lambda n: not provenance.has_own_name(n))
    for name in dict.fromkeys([*tables, *products]):
        matrix = stored[name]
        alike = sources[float(matrix[0, 0]), float(matrix[-1, -1])]
        candidates = (Tie(source, transposed) for source in alike for transposed in (True, False))
        for tie in () if name in tables else candidates:
            if _are_equal(tie.of(stored[tie.source]), matrix) and is_copy(name, tie):
                ties[name] = tie
                break
        else:
            alike.append(name)
    for name, tie in ties.items():
        del stored[name]
        nodes.insert(
            0, Node("Transpose" if tie.transposed else "Identity", (tie.source,), (name,), opset=13)
        )
    return ties


def _are_equal(a: Tensor, b: Tensor) -> bool:
    """The first row settles most pairs."""
    return a.dtype == b.dtype and torch.equal(a[:1], b[:1]) and torch.equal(a, b)


def _is_distinctive(matrix: Tensor) -> bool:
    """Zeros, or an identity matrix, can equal another weight by chance."""
    return matrix.ndim == 2 and matrix.is_floating_point() and len(matrix[-16:].unique()) > 2
