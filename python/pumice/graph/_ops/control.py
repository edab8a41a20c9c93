"""Branches and loops. They read their conditions on the host, and so wait for the device."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pumice.graph._ir import Graph
from pumice.graph._ops.registry import Kernel, Op, Unsupported, build, number, operator

Body = Callable[[Mapping[str, Any], Sequence[Any]], list[Tensor]]


def _body(op: Op, graph: Graph) -> Body:
    """Runs a subgraph, given the outer tensors that it uses and its own inputs."""
    kernels = [build(node, op.target) for node in graph.nodes]

    def run(outer: Mapping[str, Any], inputs: Sequence[Any]) -> list[Tensor]:
        values = {**outer, **dict(zip(graph.inputs, inputs, strict=True))}
        for node, kernel in zip(graph.nodes, kernels, strict=True):
            result = kernel(*(values[name] if name else None for name in node.inputs))
            if node.is_a("Shape", "Size"):
                result = op.target.place(result)
            results = result if len(node.outputs) > 1 else [result]
            values.update(zip(node.outputs, results, strict=True))
        return [values[name] for name in graph.outputs]

    return run


@operator("If", sized_by=(0,), fixed=(0,), folds=False)
def branch(op: Op) -> Kernel:
    then, otherwise = _body(op, op["then_branch"]), _body(op, op["else_branch"])

    def run(condition: Tensor, *captured: Tensor) -> tuple[Tensor, ...]:
        outer = dict(zip(op.node.inputs[1:], captured, strict=True))
        return tuple((then if condition else otherwise)(outer, ()))

    return run


@operator("Loop", host=(0, 1), folds=False)
def loop(op: Op) -> Kernel:
    body, carried = _body(op, op["body"]), len(op["body"].inputs) - 2
    if not op.has_input(0) and not op.has_input(1):
        raise Unsupported("neither a trip count nor a condition")

    def run(trips: Any, condition: Any, *rest: Tensor) -> tuple[Tensor, ...]:
        state = list(rest[:carried])
        outer = dict(zip(op.node.inputs[2 + carried :], rest[carried:], strict=True))
        going = op.target.place(torch.tensor(condition is None or number(condition)))
        history = []
        for trip in itertools.count() if trips is None else range(number(trips)):
            if condition is not None and not going:
                break
            going, *results = body(outer, [op.target.place(torch.tensor(trip)), going, *state])
            state = results[:carried]
            history.append(results[carried:])
        layouts = itertools.repeat((0, 0))
        return (*state, *_stacked(op, history, op["body"].outputs[1 + carried :], layouts))

    return run


@operator("Scan", folds=False)
def scan(op: Op) -> Kernel:
    if op.opset < 9:
        raise Unsupported("the definition of opset 8")
    body, count = _body(op, op["body"]), len(op["body"].inputs)
    carried = count - op["num_scan_inputs"]

    def layouts(side: str) -> Iterator[tuple[int, int]]:
        axes, backwards = (op.get(f"scan_{side}_{key}") for key in ("axes", "directions"))
        return zip(axes or itertools.repeat(0), backwards or itertools.repeat(0), strict=False)

    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        state = list(inputs[:carried])
        outer = dict(zip(op.node.inputs[count:], inputs[count:], strict=True))
        sequences = [
            x.unbind(axis)[:: -1 if backwards else 1]
            for x, (axis, backwards) in zip(inputs[carried:count], layouts("input"), strict=False)
        ]
        history = []
        for items in zip(*sequences, strict=True):
            results = body(outer, [*state, *items])
            state = results[:carried]
            history.append(results[carried:])
        return (*state, *_stacked(op, history, op["body"].outputs[carried:], layouts("output")))

    return run


def _stacked(
    op: Op, history: list[list[Tensor]], names: list[str], layouts: Iterator[tuple[int, int]]
) -> Iterator[Tensor]:
    """The scan outputs. If no step ran, a size that the body does not state is 0."""
    for index, (name, (axis, backwards)) in enumerate(zip(names, layouts, strict=False)):
        if history:
            yield torch.stack([step[index] for step in history][:: -1 if backwards else 1], axis)
            continue
        info = op["body"].tensors[name]
        sizes = [size if isinstance(size, int) else 0 for size in info.shape or ()]
        dtype = op.converted(info.dtype or torch.float32)
        yield torch.empty([0, *sizes], dtype=dtype, device=op.target.device).movedim(0, axis)
