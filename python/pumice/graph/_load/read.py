"""Reads a model into a checked graph and its stored tensors."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper
from onnx.defs import SchemaError
from torch import Tensor

from pumice.graph._ir import Graph, ModelError, Node, TensorInfo
from pumice.graph._load import check
from pumice.graph._load.merges import Findings, Splitter
from pumice.graph._load.protos import embedded_protos, hoist_weights, nested_graphs, stored_protos
from pumice.graph._load.selection import Names, matching
from pumice.graph._ops import Target, Unsupported, build, is_supported
from pumice.graph._tensors import (
    DTYPES,
    TensorReader,
    clear_data,
    describe,
    require_size,
    to_proto,
    type_name,
)

Source = str | os.PathLike[str] | bytes | bytearray | ModelProto

# What a builder may raise for a node that has not been checked.
_MALFORMED = (AttributeError, LookupError, RuntimeError, SchemaError, TypeError, ValueError)


@dataclass
class Parsed:
    """What a model's file holds.

    Attributes:
        hollow: The file's proto without the values of `stored`.
        stored: The initializers, and the tensors of Constant nodes.
        files: The model's file and its external data.
        findings: What the file leaves open about its weights.
    """

    hollow: ModelProto
    graph: Graph
    stored: dict[str, Tensor]
    files: set[Path]
    findings: Findings


def read(source: Source, limit: int, split: bool | Names | None) -> Parsed:
    try:
        return _read(source, limit, split)
    except UnicodeDecodeError as error:
        # Protobuf parses such a name, and refuses it only when it is copied.
        raise ModelError(f"the name {error.object!r} is not UTF-8: the model is damaged") from error


def _read(source: Source, limit: int, split: bool | Names | None) -> Parsed:
    proto, path = _parse(source)
    reader = TensorReader(path, limit)
    versions = check.opsets(proto)
    for body in (proto.graph, *nested_graphs(proto.graph.node)):
        for name, count in Counter(each.name for each in body.initializer).items():
            if count > 1:
                raise ModelError(f"initializer {name!r} is defined twice")
        if body.sparse_initializer:
            raise ModelError("the model uses what Pumice does not support: sparse initializers")
    converter = _Converter(reader, versions)
    hoist_weights(proto.graph)
    check.sort_nodes(proto.graph)

    stored = {}
    for name, each in stored_protos(proto.graph).items():
        if (tensor := converter.tensor(each, name)) is not None:
            stored[name] = tensor
            clear_data(each)
    # A saved file must hold the other external tensors itself.
    for each in embedded_protos(proto):
        is_external = each.data_location == TensorProto.EXTERNAL
        if is_external and (tensor := converter.tensor(each, each.name)) is not None:
            each.CopyFrom(to_proto(tensor, each.name))
    # Only a copy frees what protobuf's arena holds.
    hollow = ModelProto.FromString(proto.SerializeToString())
    del proto
    findings = Findings()
    if not converter.problems:
        choice = split if split is None or isinstance(split, bool) else matching(split, stored)
        findings = Splitter(hollow, stored, choice).run()

    skeleton = check.skeleton(hollow, stored)
    # The checker would stop at the first operator that it does not know.
    if not converter.problems and _knows_operators(skeleton.graph):
        check.check(skeleton)
    nodes = [converter.node(each) for each in skeleton.graph.node]
    inferred, types = check.infer_types(skeleton, strict=not converter.problems)
    for index, each in enumerate(() if converter.problems else inferred.node):
        if any(check.subgraphs(each)):
            nodes[index] = converter.node(each)
    for name, value_type in types.items():
        converter.note_type(name, value_type)
    converter.raise_problems()

    inputs = [each.name for each in skeleton.graph.input if each.name not in stored]
    made = [name for node in nodes for name in node.outputs if name]
    tensors = {name: describe(types.get(name, TypeProto())) for name in (*inputs, *made)}
    tensors |= {name: TensorInfo(each.dtype, tuple(each.shape)) for name, each in stored.items()}
    for name, info in tensors.items():
        if info.dtype is not None and info.shape is not None:
            least = [size if isinstance(size, int) else 1 for size in info.shape]
            require_size(f"tensor {name!r}", least, info.dtype, limit)
    outputs = [each.name for each in hollow.graph.output]
    graph = Graph(hollow.graph.name, nodes, inputs, outputs, tensors)
    return Parsed(hollow, graph, stored, reader.files | ({path} if path else set()), findings)


def _knows_operators(graph: GraphProto) -> bool:
    return all(
        is_supported(node.domain, node.op_type)
        and all(map(_knows_operators, check.subgraphs(node)))
        for node in graph.node
    )


def _parse(source: Source) -> tuple[ModelProto, Path | None]:
    proto, path = ModelProto(), None
    if isinstance(source, ModelProto):
        proto.CopyFrom(source)
    elif isinstance(source, str | os.PathLike | bytes | bytearray):
        if isinstance(source, bytes | bytearray):
            data = bytes(source)
        else:
            path = Path(source).absolute()
            data = path.read_bytes()
        try:
            proto.ParseFromString(data)
        except DecodeError as error:
            raise ModelError(f"{path or 'the data'} is truncated, or not an ONNX model") from error
    else:
        raise TypeError(f"expected a path, bytes or a ModelProto, got {type(source).__name__}")
    if not proto.HasField("graph"):
        raise ModelError(f"{path or 'the model'} has no graph: it is truncated, or not ONNX")
    return proto, path


class _Converter:
    """Makes nodes, and gathers all that is unsupported for one error."""

    def __init__(self, reader: TensorReader, versions: dict[str, int]) -> None:
        self.reader = reader
        self.versions = versions
        self.problems: dict[str, list[str]] = {}
        self.count = 0

    def note(self, problem: str, place: str) -> None:
        self.count += 1
        self.problems.setdefault(problem, []).append(place)

    def note_type(self, name: str, value_type: TypeProto) -> None:
        kind, code = value_type.WhichOneof("value"), value_type.tensor_type.elem_type
        if kind not in (None, "tensor_type"):
            self.note(f"values of {kind.replace('_', ' ')}", name)
        elif code and code not in DTYPES:
            self.note(f"tensors of type {type_name(code)}", name)

    def raise_problems(self) -> None:
        if self.problems:
            lines = "".join(
                f"\n  {problem}: {places[0]!r}"
                + (f" and {more} more" if (more := len(set(places)) - 1) else "")
                for problem, places in sorted(self.problems.items())
            )
            raise ModelError(f"the model uses what Pumice does not support:{lines}")

    def tensor(self, proto: TensorProto, name: str) -> Tensor | None:
        if proto.data_type in DTYPES:
            return self.reader.read(proto, name)
        self.note(f"tensors of type {type_name(proto.data_type)}", name)
        return None

    def node(self, proto: NodeProto) -> Node:
        domain = check.domain_of(proto.domain)
        place = proto.name or next(iter(proto.output), "")
        noted = self.count
        node = Node(
            proto.op_type,
            tuple(check.reads(proto)),
            tuple(proto.output),
            {each.name: self._attribute(each, place) for each in proto.attribute},
            proto.name,
            domain,
            self.versions.get(domain, 1),
        )
        label = f"{domain}.{node.op_type}" if domain else node.op_type
        if not is_supported(domain, node.op_type):
            self.note(f"operator {label}", place)
        elif self.count == noted:
            try:
                build(node, Target(torch.device("cpu"), limit=self.reader.limit))
            except Unsupported as error:
                self.note(f"{label} with {error}", place)
            except _MALFORMED as error:
                self.note(f"{label} with invalid attributes ({error})", place)
        return node

    def _attribute(self, proto: AttributeProto, place: str) -> Any:
        if proto.type == AttributeProto.TENSOR:
            return self.tensor(proto.t, place)
        if proto.type == AttributeProto.GRAPH:
            return self._subgraph(proto.g)
        if proto.type == AttributeProto.STRING:
            return proto.s.decode(errors="replace")
        if proto.type == AttributeProto.STRINGS:
            return [each.decode(errors="replace") for each in proto.strings]
        return helper.get_attribute_value(proto)

    def _subgraph(self, proto: GraphProto) -> Graph:
        constants = [
            helper.make_node("Constant", [], [each.name], value=each) for each in proto.initializer
        ]
        nodes = [self.node(each) for each in (*constants, *proto.node)]
        inputs, outputs = ([each.name for each in side] for side in (proto.input, proto.output))
        declared = {each.name: describe(each.type) for each in proto.output}
        return Graph(proto.name, nodes, inputs, outputs, declared)
