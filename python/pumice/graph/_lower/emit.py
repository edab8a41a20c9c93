"""Turns a model into a torch.fx graph.

fx generates Python source from a graph. So that a file cannot put code there, the graph holds only
names made here, numbers, and references to kernels; the file's names stay in `meta`.
"""

import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, fx, nn

from pumice.graph._ir import Graph, Node, needed_for
from pumice.graph._lower.fuse import fuse
from pumice.graph._lower.placement import SMALL_ELEMENTS, host_nodes
from pumice.graph._ops import Kernel, Target, build, definition


class _Source(Protocol):
    """The parts of a `Model` that its modules are made from."""

    _graph: Graph
    _constants: dict[str, Tensor]
    _paths: dict[str, tuple[str, ...]]

    def _target(self, training: bool) -> Target: ...
    def _tensor(self, name: str) -> Tensor: ...


def lower(
    model: _Source,
    outputs: Sequence[str],
    *,
    training: bool,
    keep: Collection[str] = (),
    unfused: Collection[str] = (),
    bind: bool = True,
) -> fx.GraphModule:
    """A module, for the model's present device and type, that returns `outputs` as a tuple.

    Its placeholders are the inputs that it needs. A node's `meta` has "tensor", the name of the
    tensor that it holds; a call's has "onnx", its `Node`, and "host", whether it runs on the host.

    Args:
        keep: Further tensors that must have a node, so that they are not fused away.
        unfused: Tensors whose node must not be fused with another.
        bind: Whether the module holds the model's weights; if not, they are further placeholders.
    """
    graph, constants = model._graph, model._constants
    wanted = [*outputs, *keep]
    graph.require([*wanted, *unfused])
    nodes = [node for node in graph.nodes if constants.keys().isdisjoint(node.outputs)]
    nodes = fuse(needed_for(nodes, wanted), constants, graph.tensors, wanted, unfused)
    used = {*wanted, *(name for node in nodes for name in node.inputs)}

    with torch.inference_mode(False):
        emitter = _Emitter(model._target(training), constants)
        for name in graph.inputs:
            if name in used:
                emitter.placeholder(name)
        for name in model._paths:
            if name in used and bind:
                emitter.values[name] = emitter.attribute(name, model._tensor(name))
            elif name in used:
                emitter.placeholder(name)
        on_host = host_nodes(nodes, constants)
        for node in nodes:
            emitter.call(node, node in on_host)
        results = [emitter.value(name, on_host=False) for name in wanted]
        emitter.graph.output(tuple(results[: len(outputs)]))
    return fx.GraphModule(emitter.root, emitter.graph)


class _Emitter:
    def __init__(self, target: Target, constants: Mapping[str, Tensor]) -> None:
        self.target = target
        self.host = replace(target, device=torch.device("cpu"), floats={})
        self.constants = constants
        self.graph = fx.Graph()
        self.root = nn.Module()
        self.values: dict[str, fx.Node] = {}
        self.host_constants: dict[str, fx.Node] = {}

    def placeholder(self, name: str) -> None:
        self.values[name] = self.graph.placeholder(f"input{len(self.graph.nodes)}")
        self.values[name].meta["tensor"] = name

    def attribute(self, name: str, tensor: Tensor) -> fx.Node:
        key = f"stored{len(self.graph.nodes)}"
        if isinstance(tensor, nn.Parameter):
            self.root.register_parameter(key, tensor)
        else:
            self.root.register_buffer(key, tensor)
        result = self.graph.get_attr(key)
        result.meta["tensor"] = name
        return result

    def value(self, name: str, on_host: bool) -> fx.Node:
        if name not in self.constants:
            return self.values[name]
        on_host = on_host and self.target != self.host
        made = self.host_constants if on_host else self.values
        if name not in made:
            target = self.host if on_host else self.target
            made[name] = self.attribute(name, target.place(self.constants[name]))
            made[name].meta["host"] = on_host
        return made[name]

    def call(self, node: Node, on_host: bool) -> None:
        arguments = [self._argument(node, slot, on_host) for slot in range(len(node.inputs))]
        kernel = build(node, self.host if on_host else self.target)
        moved = [
            slot
            for slot, each in enumerate(arguments)
            if isinstance(each, fx.Node)
            and each.meta.get("host")
            and not (on_host or definition(node).reads_on_host(slot))
        ]
        if moved and self.target != self.host:
            kernel = _moving(kernel, moved, self.target)
        # The type is a key of the registry by now, so it is the project's own string.
        kernel.__name__ = f"run_{node.op_type.lower()}"
        result = self.graph.call_function(kernel, tuple(arguments))
        result.meta.update(onnx=node, host=on_host)
        for slot, name in enumerate(node.outputs):
            if name:
                is_alone = len(node.outputs) == 1
                each = (
                    result
                    if is_alone
                    else self.graph.call_function(operator.getitem, (result, slot))
                )
                each.meta.update(tensor=name, host=on_host)
                self.values[name] = each

    def _argument(self, node: Node, slot: int, on_host: bool) -> Any:
        name, traits = node.inputs[slot], definition(node)
        constant = self.constants.get(name)
        # A file fixes `training_mode` when it is exported; the module's mode replaces that.
        if not name or (constant is not None and node.is_a("Dropout") and slot == 2):
            return None
        if constant is not None and (
            (slot in traits.host and constant.numel() <= SMALL_ELEMENTS)
            or (slot in traits.scalars and constant.ndim == 0)
        ):
            return constant.tolist()
        return self.value(name, on_host or traits.reads_on_host(slot))


def _moving(kernel: Kernel, slots: list[int], target: Target) -> Kernel:
    def run(*inputs: Any) -> Any:
        values = list(inputs)
        for slot in slots:
            values[slot] = target.place(values[slot])
        return kernel(*values)

    return run
