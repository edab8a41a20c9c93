"""Undoes what exporters do to weights: merging equal ones, and copying tied ones."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pumice.graph._ir import Node, consumers
from pumice.graph._load.check import domain_of
from pumice.graph._load.read import Parsed
from pumice.graph._tensors import declare


@dataclass(frozen=True)
class Tie:
    """An initializer that is a copy of the table `source`."""

    source: str
    transposed: bool

    def of(self, table: Tensor) -> Tensor:
        return table.T if self.transposed else table


def is_statistic(node: Node, slot: int) -> bool:
    return node.is_a("BatchNormalization") and slot in (3, 4)


def aliases(nodes: list[Node], stored: dict[str, Tensor]) -> dict[str, str]:
    """The tensors that Identity makes of stored ones, each with its origin."""
    origins: dict[str, str] = {}
    for node in nodes:
        if node.is_a("Identity") and (node.inputs[0] in stored or node.inputs[0] in origins):
            origins[node.outputs[0]] = origins.get(node.inputs[0], node.inputs[0])
    return origins


def split_merged(parsed: Parsed, every_alias: bool) -> None:
    """Gives aliases initializers of their own. Running statistics always get theirs, since they
    are updated in place."""
    nodes, stored, proto = parsed.graph.nodes, parsed.stored, parsed.hollow.graph
    origins = aliases(nodes, stored)
    statistics = {
        origins.get(name, name)
        for node in nodes
        for slot, name in enumerate(node.inputs)
        if is_statistic(node, slot)
    }
    for index in reversed(range(len(proto.node))):
        name = next(iter(proto.node[index].output), "")
        if proto.node[index].op_type == "Identity" and name in origins:
            origin = stored[origins[name]]
            if origins[name] in statistics or (every_alias and origin.is_floating_point()):
                del proto.node[index]
                _store(parsed, name, origins[name])
    nodes[:] = [node for node in nodes if stored.keys().isdisjoint(node.outputs)]
    _split_readers(parsed, every_alias)


def _split_readers(parsed: Parsed, every_alias: bool) -> None:
    """torch's newer exporter merges without Identity. Only a weight that still holds its initial
    zeros or ones is surely merged by chance, and not shared on purpose."""
    nodes, stored = parsed.graph.nodes, parsed.stored
    # A node that came from a function may have the outputs of the call, but not its inputs.
    in_file = {
        (domain_of(each.domain), each.op_type, *each.output): each
        for each in parsed.hollow.graph.node
    }
    initializers = {each.name for each in parsed.hollow.graph.initializer}
    readers = consumers(nodes)
    position = {node: index for index, node in enumerate(nodes)}
    for shared, tensor in list(stored.items()):
        uses = readers[shared]
        is_untrained = every_alias and shared in initializers and len(uses) > 1 and _is_flat(tensor)
        apart = [
            (node, slot)
            for node, slot in uses
            if (is_untrained or is_statistic(node, slot))
            and (proto := in_file.get((node.domain, node.op_type, *node.outputs))) is not None
            and slot < len(proto.input)
        ]
        for node, slot in apart[1:] if len(apart) == len(uses) else apart:
            index, name = position[node], shared
            while name in parsed.graph.tensors:
                name += f"_{index}"
            _store(parsed, name, shared)
            in_file[(node.domain, node.op_type, *node.outputs)].input[slot] = name
            inputs = nodes[index].inputs
            nodes[index] = replace(node, inputs=(*inputs[:slot], name, *inputs[slot + 1 :]))


def _is_flat(tensor: Tensor) -> bool:
    is_vector = tensor.is_floating_point() and tensor.numel() > 1
    return is_vector and bool((tensor == 0).all() or (tensor == 1).all())


def _store(parsed: Parsed, name: str, origin: str) -> None:
    parsed.stored[name] = parsed.stored[origin].clone()
    parsed.graph.tensors[name] = parsed.graph.tensors[origin]
    parsed.hollow.graph.initializer.append(declare(parsed.stored[name], name))


def tie_copies(parsed: Parsed) -> dict[str, Tie]:
    """Finds each matrix that equals an embedding table, and computes it from the table instead."""
    nodes, stored = parsed.graph.nodes, parsed.stored

    def matrices(slot: int, *op_types: str) -> list[str]:
        names = dict.fromkeys(node.inputs[slot] for node in nodes if node.is_a(*op_types))
        return [
            name
            for name in names
            if name in stored and stored[name].ndim == 2 and stored[name].is_floating_point()
        ]

    tables = [name for name in matrices(0, "Gather") if _is_distinctive(stored[name])]
    ties = {}
    for name in matrices(1, "MatMul", "Gemm"):
        candidates = (Tie(table, transposed) for table in tables for transposed in (True, False))
        for tie in () if name in tables else candidates:
            if _are_equal(tie.of(stored[tie.source]), stored[name]):
                ties[name] = tie
                break
    for name, tie in ties.items():
        del stored[name]
        nodes.insert(
            0, Node("Transpose" if tie.transposed else "Identity", (tie.source,), (name,), opset=13)
        )
    return ties


def _are_equal(a: Tensor, b: Tensor) -> bool:
    """The first row settles most pairs."""
    return a.dtype == b.dtype and torch.equal(a[:1], b[:1]) and torch.equal(a, b)


def _is_distinctive(table: Tensor) -> bool:
    """Zeros, or an identity matrix, can equal another weight by chance."""
    return len(table[-16:].unique()) > 2
