"""Finds the tensors that a model's proto stores, however deeply they are nested."""

from collections import Counter
from collections.abc import Iterable, Iterator

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from pumice.graph._load.check import defined, domain_of, subgraphs
from pumice.graph._tensors import DTYPES


def stored_protos(graph: GraphProto) -> dict[str, TensorProto]:
    """The graph's own initializers, and the tensors of its Constant nodes."""
    protos = {each.name: each for each in graph.initializer}
    for node in graph.node:
        is_constant = node.op_type == "Constant" and not domain_of(node.domain)
        if is_constant and node.output and [each.name for each in node.attribute] == ["value"]:
            protos[node.output[0]] = node.attribute[0].t
    return protos


def nested_graphs(nodes: Iterable[NodeProto]) -> Iterator[GraphProto]:
    for node in nodes:
        for graph in subgraphs(node):
            yield graph
            yield from nested_graphs(graph.node)


def embedded_protos(model: ModelProto) -> Iterator[TensorProto]:
    """The tensors of all attributes, and the initializers of subgraphs."""
    nodes = [node for body in (model.graph, *model.functions) for node in body.node]
    for graph in list(nested_graphs(nodes)):
        nodes += graph.node
        yield from graph.initializer
    attributes = [each for node in nodes for each in node.attribute]
    attributes += [each for function in model.functions for each in function.attribute_proto]
    yield from (each.t for each in attributes if each.HasField("t"))


def hoist_weights(graph: GraphProto) -> None:
    """Moves the floating-point tensors of subgraphs to the main graph, where they can train.
    Branches may use one name for different tensors, so a name may change."""
    inner_graphs = list(nested_graphs(graph.node))
    definitions = Counter(name for each in (graph, *inner_graphs) for name in defined(each))
    for inner in inner_graphs:
        # A subgraph may not return an outer tensor as it is.
        bound = {each.name for each in (*inner.input, *inner.output)}
        moved = {}
        for name, proto in stored_protos(inner).items():
            dtype = DTYPES.get(proto.data_type)
            if name in bound or not proto.dims or dtype is None or not dtype.is_floating_point:
                continue
            definitions[name] -= 1
            moved[name] = name
            while definitions[moved[name]]:
                moved[name] += "_"
            definitions[moved[name]] += 1
        for index, each in reversed(list(enumerate(inner.initializer))):
            if each.name in moved:
                graph.initializer.append(each)
                graph.initializer[-1].name = moved[each.name]
                del inner.initializer[index]
        for index, node in reversed(list(enumerate(inner.node))):
            if node.op_type == "Constant" and node.output and node.output[0] in moved:
                graph.node.append(helper.make_node("Constant", [], [moved[node.output[0]]]))
                graph.node[-1].attribute.extend(node.attribute)
                del inner.node[index]
        _rename(inner, moved)


def _rename(graph: GraphProto, names: dict[str, str]) -> None:
    hidden = defined(graph)
    names = {old: new for old, new in names.items() if old != new and old not in hidden}
    if not names:
        return
    for each in (*graph.output, *graph.value_info):
        each.name = names.get(each.name, each.name)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        for inner in subgraphs(node):
            _rename(inner, names)
