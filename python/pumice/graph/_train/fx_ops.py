"""Reads a lowered model as a list of a plan's operations."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from pumice.graph._train.plan import Op


@dataclass
class Lowered:
    """`stored` has the weights and constants, and `results` the value behind each output."""

    ops: list[Op]
    feeds: list[str]
    stored: dict[str, Tensor]
    results: list[str]


def read_ops(module: fx.GraphModule) -> Lowered:
    lowered = Lowered([], [], {}, [])
    names: dict[fx.Node, str] = {}
    taken: set[str] = set()

    def name_of(node: fx.Node) -> str:
        if node not in names:
            name = node.meta.get("tensor", f"Constant___{node.name}")
            names[node] = f"{name}___{node.name}" if name in taken else name
            taken.add(names[node])
        return names[node]

    for node in module.graph.nodes:
        if node.op == "placeholder":
            lowered.feeds.append(name_of(node))
        elif node.op == "get_attr":
            lowered.stored[name_of(node)] = operator.attrgetter(node.target)(module)
        elif node.op == "output":
            lowered.results = [name_of(each) for each in node.args[0]]
        elif node.target is not operator.getitem:
            source = node.meta["onnx"]
            picks = [user for user in node.users if user.target is operator.getitem]
            inputs = tuple(name_of(each) for each in node.args if isinstance(each, fx.Node))
            outputs = tuple(map(name_of, picks or [node]))
            run = _runner(node, [pick.args[1] for pick in picks])
            attributes = dict(source.attributes)
            if source.fused:
                attributes["fused"] = [member.op_type for member in source.fused]
            name = source.name or outputs[0]
            lowered.ops.append(Op(source.op_type, name, inputs, outputs, run, attributes))
    return lowered


def _runner(node: fx.Node, picks: Sequence[Any]) -> Callable[..., Sequence[Any]]:
    kernel = node.target
    assert callable(kernel)
    assert not node.kwargs
    slots = [slot for slot, each in enumerate(node.args) if isinstance(each, fx.Node)]
    # A node would keep its module alive, and with it the constants of every stage.
    template = [None if slot in slots else each for slot, each in enumerate(node.args)]

    def run(*inputs: Any) -> Sequence[Any]:
        arguments = template.copy()
        for slot, value in zip(slots, inputs, strict=True):
            arguments[slot] = value
        result = kernel(*arguments)
        return [result[index] for index in picks] if picks else (result,)

    return run
