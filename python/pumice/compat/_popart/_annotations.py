"""Reads a session's stages, serialized products and variables from its model and options."""

from collections.abc import Mapping

from pumice import graph
from pumice.compat._popart import _builder
from pumice.compat._popart._errors import require
from pumice.compat._popart._options import DeviceInfo, SessionOptions, VirtualGraphMode
from pumice.graph._internal import Kind

_VARIABLE_KINDS = (Kind.WEIGHT, Kind.CONSTANT)


def stages(model: graph.Model, options: SessionOptions, device: DeviceInfo) -> int | dict[str, int]:
    """Without pipelining, virtual graphs only place operations, and here all share one device."""
    mode = options.virtualGraphMode
    devices = _marks(model, _builder.DEVICE)
    if mode is VirtualGraphMode.Manual and devices and device.numIpus is not None:
        require(
            max(devices.values()) < device.numIpus,
            f"virtual graph {max(devices.values())} does not fit {device.numIpus} IPUs",
        )
    if not options.enablePipelining:
        return 1
    require(mode is not VirtualGraphMode.Off, "pipelining needs a virtualGraphMode other than Off")
    marks = _marks(model, _builder.STAGE) or devices
    if not marks:
        require(
            mode is not VirtualGraphMode.Manual, "Manual mode needs virtual graphs in the model"
        )
        return device.numIpus or 1
    numbers = sorted(set(marks.values()))
    return {name: numbers.index(number) for name, number in marks.items()}


def serializations(model: graph.Model) -> Mapping[str, graph.Serialization]:
    found, tensors = {}, model.tensors
    for node in model._graph.nodes:
        mode = node.attributes.get(_builder.SERIALIZE_MODE, "none")
        if mode == "none":
            continue
        shapes = [tensors[name].shape for name in node.inputs]
        ranks = {len(shape) for shape in shapes if shape is not None}
        require(ranks in ({2}, {3}, set()), f"{node}: serializing needs equal ranks, 2 or 3")
        factor = node.attributes.get(_builder.SERIALIZE_FACTOR, 0)
        precise = bool(node.attributes.get(_builder.SERIALIZE_PRECISION))
        found[node.outputs[0]] = graph.Serialization(mode, factor, keep_precision=precise)
    return found


def variables(model: graph.Model) -> list[str]:
    """PopART trains every initializer that a gradient reaches, scalars and masks too, and never
    the tensor of a Constant node."""
    initializers = [name for name in model._initializers() if name not in model._literals]
    return [name for name in initializers if model._roles[name].kind in _VARIABLE_KINDS]


def _marks(model: graph.Model, key: str) -> dict[str, int]:
    return {n.outputs[0]: n.attributes[key] for n in model._graph.nodes if key in n.attributes}
