"""Tells whether a tensor holds scores or probabilities, from the nodes that compute it.

A loss that takes scores would squash probabilities a second time, and train the model badly.
"""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from pumice.graph._ir import Node, flattened, needed_for, producers
from pumice.graph._model import Model
from pumice.graph._ops import definition

_PICKING = ("Slice", "Split", "Gather", "GatherElements", "GatherND", "Compress")
# Each element of the result is one of the first input's.
SELECTING = (
    *("Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Expand", "Tile", "DepthToSpace", "SpaceToDepth", *_PICKING),
)
# Each lies within the range of the first input, or near enough.
_BLENDING = (
    *("ReduceMean", "ReduceMax", "ReduceMin", "Resize", "Upsample", "Pad", "Clip", "Dropout"),
    *("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool", "TopK", "Relu"),
)
_JOINING = ("Concat", "Mean", "Max", "Min", "Where", "If")
_ROUNDING = 1e-3


class Holds(enum.Enum):
    SCORES = enum.auto()
    PROBABILITIES = enum.auto()
    LOGARITHMS = enum.auto()
    UNCLEAR = enum.auto()


@dataclass(frozen=True)
class Reading:
    """What a tensor holds.

    Attributes:
        of_classes: Whether the probabilities come from a distribution, not each by itself.
        is_partial: Whether some of that distribution's classes may have been left out.
        most: A bound on them, which a sum or a product may have moved from 1.
    """

    holds: Holds
    of_classes: bool = False
    is_partial: bool = False
    most: float = 1.0


SCORES, _UNCLEAR = Reading(Holds.SCORES), Reading(Holds.UNCLEAR)


def reading_of(model: Model, name: str) -> Reading:
    nodes = list(flattened(needed_for(model._graph.nodes, [name])))
    makers, readings = producers(nodes), dict.fromkeys(model._graph.inputs, SCORES)
    stored = model._constants | model._stored()
    for node in nodes:
        if any(each in readings for each in node.inputs):
            reading = _read(node, readings, makers, stored, model._constants)
            readings |= dict.fromkeys(filter(None, node.outputs), reading)
    found = readings.get(name, SCORES)
    return _UNCLEAR if found.most > 1 + _ROUNDING else found


def _read(
    node: Node,
    readings: Mapping[str, Reading],
    makers: Mapping[str, Node],
    stored: Mapping[str, Tensor],
    constants: Mapping[str, Tensor],
) -> Reading:
    if node.is_a("Softmax", "Sigmoid", "HardSigmoid", "LogSoftmax") or _is_share(node, makers):
        holds = Holds.LOGARITHMS if node.is_a("LogSoftmax") else Holds.PROBABILITIES
        return Reading(holds, of_classes=not node.is_a("Sigmoid", "HardSigmoid"))
    if node.is_a(*SELECTING, *_BLENDING):
        reading = readings.get(node.inputs[0], SCORES)
        picks = node.is_a(*_PICKING) and reading.of_classes
        return replace(reading, is_partial=True) if picks else reading
    data = [n for slot, n in enumerate(node.inputs) if n and definition(node).differentiates(slot)]
    given = [readings[name] for name in data if name in readings]
    kinds = {each.holds for each in given}
    if kinds <= {Holds.SCORES}:
        # A softmax or a sigmoid can be spelled out in many ways, but each has an exponential.
        return _UNCLEAR if node.is_a("Exp") else SCORES
    if definition(node).weights:
        # A layer makes new scores, unless it only adds classes up.
        tables = [stored[name] for name in data if name in stored]
        return _UNCLEAR if any(((t == 0) | (t == 1)).all() for t in tables[:1]) else SCORES
    if Holds.SCORES in kinds and not node.is_a(*_JOINING):
        # An input that multiplies probabilities may be a mask.
        sources = [_source(name, makers) for name in data if name in readings]
        is_masked = node.is_a("Mul") and any(each not in makers for each in sources)
        return _UNCLEAR if is_masked else SCORES
    if kinds == {Holds.LOGARITHMS}:
        if node.is_a("Exp"):
            return replace(given[0], holds=Holds.PROBABILITIES)
        return given[0] if node.is_a("Concat", "If") and len(set(given)) == 1 else SCORES
    if node.is_a("Log"):
        is_plain = kinds == {Holds.PROBABILITIES} and given[0].most <= 1 + _ROUNDING
        return replace(given[0], holds=Holds.LOGARITHMS) if is_plain else SCORES
    if kinds != {Holds.PROBABILITIES}:
        return SCORES if kinds == {Holds.SCORES, Holds.LOGARITHMS} else _UNCLEAR
    bounds = []
    for name in data:
        if name in readings:
            bounds.append(readings[name].most)
        elif name in constants and constants[name].numel() and constants[name].min() >= 0:
            bounds.append(float(constants[name].max()))
        else:
            return _UNCLEAR
    of_classes = all(each.of_classes for each in given)
    joined = Reading(Holds.PROBABILITIES, of_classes, all(each.is_partial for each in given))
    if node.is_a(*_JOINING):
        return replace(joined, most=max(bounds))
    if node.is_a("Add", "Sum", "Mul"):
        return replace(joined, most=math.prod(bounds) if node.is_a("Mul") else sum(bounds))
    if node.is_a("Div") and data[1] in constants and (least := float(constants[data[1]].min())):
        return replace(joined, most=bounds[0] / least)
    if node.is_a("Sub") and data[0] in constants and bounds[0] == 1:
        return Reading(Holds.PROBABILITIES, most=max(bounds))
    return _UNCLEAR


def _source(name: str, makers: Mapping[str, Node]) -> str:
    """The tensor whose elements this one selects."""
    while name in makers and makers[name].is_a(*SELECTING):
        name = makers[name].inputs[0]
    return name


def _is_share(node: Node, makers: Mapping[str, Node]) -> bool:
    """x / sum(x), which is how a softmax is spelled out."""
    total = makers.get(_source(node.inputs[1], makers)) if node.is_a("Div") else None
    return total is not None and total.is_a("ReduceSum") and total.inputs[0] == node.inputs[0]
