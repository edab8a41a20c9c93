"""Checks a model's structure and infers its tensors' types, with the onnx package."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import onnx
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper
from torch import Tensor

from pumice.graph._ir import ModelError
from pumice.graph._tensors import ONNX_TYPES, to_proto

# Inference reads the values of shapes, axes and scales, and of nothing larger.
INFERRED_ELEMENTS = 256
# Functions that call each other twice double with each level.
_MOST_NODES = 1_000_000
_MOST_BYTES = 2**31

_ONNX_ERRORS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    RuntimeError,
    ValueError,
)


def opsets(model: ModelProto) -> dict[str, int]:
    """The version of each domain. One that only functions use need not be the model's import."""
    if not model.opset_import:
        raise ModelError("the model imports no opset: it is truncated, or not an ONNX model")
    imports = (each for body in (*model.functions, model) for each in body.opset_import)
    versions = {domain_of(each.domain): each.version for each in imports}
    newest = onnx.defs.onnx_opset_version()
    if not 1 <= versions.get("", newest) <= newest:
        raise ModelError(
            f"the model has opset {versions['']}, and onnx {onnx.__version__} knows 1 to {newest}"
        )
    return versions


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, then the outer tensors that its subgraphs use."""
    captured: dict[str, None] = {}
    for graph in subgraphs(node):
        local = defined(graph)
        used = [name for inner in graph.node for name in reads(inner)]
        used += [each.name for each in graph.output]
        captured.update(dict.fromkeys(name for name in used if name and name not in local))
    return [*node.input, *captured]


def _given(graph: GraphProto) -> set[str]:
    return {each.name for each in (*graph.input, *graph.initializer)}


def defined(graph: GraphProto) -> set[str]:
    return _given(graph) | {name for node in graph.node for name in node.output}


def sort_nodes(graph: GraphProto) -> None:
    """Orders the nodes so that they can run, and keeps an order that already can."""
    given = _given(graph)
    made: set[str] = set()
    for name in (name for node in graph.node for name in node.output if name):
        if name in made or name in given:
            raise ModelError(f"tensor {name!r} is defined twice")
        made.add(name)
    for name in (*given, *made):
        if not isinstance(name, str):
            raise ModelError(f"the tensor name {name!r} is not UTF-8: the model is damaged")
    waiting = [set(reads(node)) - given - {""} for node in graph.node]
    readers = defaultdict(list)
    for index, names in enumerate(waiting):
        for name in names:
            readers[name].append(index)
    for name in (*readers, *(each.name for each in graph.output)):
        if name not in made and name not in given:
            raise ModelError(f"tensor {name!r} is used, but nothing in the model defines it")

    ready = [index for index, names in enumerate(waiting) if not names]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for name in graph.node[order[-1]].output:
            for index in readers[name]:
                waiting[index].remove(name)
                if not waiting[index]:
                    heapq.heappush(ready, index)
    if len(order) < len(waiting):
        raise ModelError(f"the graph has a cycle through {_cycle(graph, waiting)}")
    if order != sorted(order):
        nodes = [NodeProto.FromString(graph.node[index].SerializeToString()) for index in order]
        del graph.node[:]
        graph.node.extend(nodes)


def _cycle(graph: GraphProto, waiting: list[set[str]]) -> str:
    source = {
        name: min(names)
        for node, names in zip(graph.node, waiting, strict=True)
        for name in node.output
        if names
    }
    path: dict[str, int] = {}
    name = next(iter(source))
    while name not in path:
        path[name] = len(path)
        name = source[name]
    return ", ".join(map(repr, list(path)[path[name] :][::-1][:8]))


def skeleton(model: ModelProto, stored: Mapping[str, Tensor]) -> ModelProto:
    """A copy of a model whose stored tensors are hollow, with the large ones as inputs and its
    functions inlined. Checks are then quick, and work above protobuf's 2 GB."""
    copy = ModelProto()
    copy.CopyFrom(model)
    copy.ir_version = max(copy.ir_version, 4)
    graph = copy.graph
    inputs = [each for each in model.graph.input if each.name not in stored]
    for field in (graph.input, graph.initializer, graph.node, copy.opset_import):
        del field[:]
    graph.input.extend(inputs)
    graph.node.extend(node for node in model.graph.node if stored.keys().isdisjoint(node.output))
    graph.name = graph.name or "graph"
    for name, tensor in stored.items():
        if tensor.numel() <= INFERRED_ELEMENTS:
            graph.initializer.append(to_proto(tensor, name))
        else:
            kind = ONNX_TYPES[tensor.dtype]
            graph.input.append(helper.make_tensor_value_info(name, kind, tensor.shape))
    for domain, version in opsets(model).items():
        copy.opset_import.add(domain=domain, version=version)
    for each in graph.node:
        each.domain = domain_of(each.domain)
    for value in (*graph.input, *graph.output, *graph.value_info):
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_value < 0:
                dim.Clear()
    if not copy.functions:
        return copy
    _require_finite_inlining(copy)
    try:
        return onnx.inliner.inline_local_functions(copy)
    except _ONNX_ERRORS as error:
        raise ModelError(f"the model's functions are not valid: {error}") from error


def _require_finite_inlining(model: ModelProto) -> None:
    bodies = {(each.domain, each.name, each.overload): each.node for each in model.functions}
    sizes: dict[tuple[str, str, str], tuple[int, int]] = {}

    def size(nodes: Iterable[NodeProto], callers: tuple[object, ...]) -> tuple[int, int]:
        """Bounds on the number of nodes and on their bytes."""
        all_nodes = all_bytes = 0
        for node in nodes:
            count, length = size((n for graph in subgraphs(node) for n in graph.node), callers)
            count, length = count + 1, length + sum(each.ByteSize() for each in node.attribute)
            key = (node.domain, node.op_type, node.overload)
            if key in bodies:
                if key in callers or len(callers) > 100:
                    raise ModelError(
                        f"function {node.op_type!r} is in a cycle of calls, or over 100 deep"
                    )
                if key not in sizes:
                    sizes[key] = size(bodies[key], (*callers, key))
                # Each node of the body may take a copy of the call's attributes.
                body_nodes, body_bytes = sizes[key]
                count, length = 1 + body_nodes * count, body_bytes + body_nodes * length
            all_nodes, all_bytes = all_nodes + count, all_bytes + length
        return all_nodes, all_bytes

    count, length = size(model.graph.node, ())
    if count > _MOST_NODES or length > _MOST_BYTES:
        raise ModelError(
            f"the model's functions expand to over {_MOST_NODES:,} nodes or {_MOST_BYTES:,} bytes, "
            "the limits"
        )


def check(model: ModelProto) -> None:
    """Runs ONNX's checker on a skeleton. Shapes that it would demand may be left out."""
    copy = ModelProto()
    copy.CopyFrom(model)
    del copy.graph.output[:]
    for each in copy.graph.input:
        if each.type.HasField("tensor_type"):
            each.type.tensor_type.shape.SetInParent()
    try:
        onnx.checker.check_model(copy)
    except _ONNX_ERRORS as error:
        raise ModelError(f"the model is not valid: {error}") from error


def infer_types(model: ModelProto, strict: bool = True) -> tuple[GraphProto, dict[str, TypeProto]]:
    """A skeleton's graph with the types of its subgraphs' outputs, and those of its own tensors."""

    def infer() -> GraphProto:
        return onnx.shape_inference.infer_shapes(model, check_type=strict, strict_mode=strict).graph

    try:
        graph = infer()
    except _ONNX_ERRORS:
        # Tools that edit a model often leave stale shapes, which runtimes overlook.
        del model.graph.value_info[:]
        for each in model.graph.output:
            if each.type.HasField("tensor_type"):
                each.type.tensor_type.ClearField("shape")
        # Pad may have int32 axes, but ONNX's inference fails if it can read them.
        for index, tensor in reversed(list(enumerate(model.graph.initializer))):
            if tensor.data_type == TensorProto.INT32:
                model.graph.input.append(helper.make_value_info(tensor.name, _type_of(tensor)))
                del model.graph.initializer[index]
        try:
            graph = infer()
        except _ONNX_ERRORS as error:
            raise ModelError(f"the model's types or shapes do not fit: {error}") from error
    types = {each.name: each.type for each in (*graph.value_info, *graph.output, *graph.input)}
    types.update({each.name: _type_of(each) for each in graph.initializer})
    return graph, types


def _type_of(tensor: TensorProto) -> TypeProto:
    return helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
