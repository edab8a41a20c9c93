"""Turns a model and what is asked of it into each stage's forward and backward programs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pumice.graph._ir import needed_for, producers
from pumice.graph._lower.emit import lower
from pumice.graph._model import Model
from pumice.graph._train import losses
from pumice.graph._train.fx_ops import read_ops
from pumice.graph._train.loss_ops import LOSS, loss_ops
from pumice.graph._train.matmul import Serialization, check_shapes, serialized
from pumice.graph._train.plan import ACCUMULATED, GRADIENT, Op, Program, single
from pumice.graph._train.stages import Stages, balanced, by_stage, crossings, pinned_tensors

ANCHOR = "Anchor___"
# A scalar beside the feeds, with which the backward pass starts.
LOSS_SCALE = "LossScale___"


@dataclass(frozen=True)
class Request:
    model: Model
    stages: Stages
    serialize: Mapping[str, Serialization]
    anchors: Sequence[str]
    loss: str | losses.Loss | None = None
    gradients: Sequence[str] = ()
    backward: bool = False
    training_mode: bool = False


@dataclass(frozen=True)
class Stage:
    """`reports` names the values that a micro-batch leaves for the caller."""

    forward: Program
    backward: Program
    stored: dict[str, Tensor]
    receives: tuple[str, ...]
    sends: tuple[str, ...]
    reports: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Plan:
    """`feeds` are the model's inputs that it reads, and `targets` the loss's own.

    `holders` gives the stages that use each stored tensor, and `trained` the trainable weights
    that the loss depends on. `value_of` says under which name each requested tensor is computed.
    """

    feeds: list[str]
    targets: list[str]
    trains: bool
    value_of: dict[str, str]
    request: Request
    stages: list[Stage] = field(default_factory=list)
    holders: dict[str, list[int]] = field(default_factory=dict)
    trained: list[str] = field(default_factory=list)


def make_plan(request: Request) -> Plan:
    model = request.model
    count, pins = pinned_tensors(request.stages)
    scoring, scored, targets = loss_ops(model, request.loss, request.gradients)
    _check_names(request, [*scored, *pins])
    wanted = list(dict.fromkeys([*scored, *request.anchors, *request.gradients]))
    computed = producers(needed_for(model._graph.nodes, wanted))
    pins = {name: stage for name, stage in pins.items() if name in computed}
    unfused = [name for name in request.serialize if name in computed]
    outputs = list(dict.fromkeys([*wanted, *unfused, *_surviving(request, pins)]))
    module = lower(
        model, outputs, training=request.training_mode, keep=request.gradients, unfused=unfused
    )
    lowered = read_ops(module)
    value_of = dict(zip(outputs, lowered.results, strict=True))
    ops = lowered.ops + [
        replace(op, inputs=tuple(value_of.get(name, name) for name in op.inputs)) for op in scoring
    ]
    pins = {value_of.get(name, name): stage for name, stage in pins.items()}
    if isinstance(request.stages, int) and count > 1:
        sizes = {name: tensor.numel() for name, tensor in lowered.stored.items()}
        pins = balanced(lowered.ops, count, lowered.feeds, sizes)
    splits = {value_of[name]: request.serialize[name] for name in unfused}
    divided = [_with_splits(each, splits) for each in by_stage(ops, count, pins)]

    sources = {*lowered.feeds, *targets, *lowered.stored}
    watched = {name: value_of[name] for name in request.gradients}
    divided = [_with_watches(each, list(watched.values()), sources) for each in divided]
    # A weight or input that nothing reads has a gradient all the same: zero.
    unread = set(watched.values()) - {op.outputs[0] for each in divided for op in each}
    divided[-1] += [single("Watch", [name], name, _watch) for name in sorted(unread & sources)]
    for name in request.anchors:
        _add_anchor(divided, name, value_of[name], model.device)

    plan = Plan(lowered.feeds, targets, request.backward, value_of, request)
    reached = {name for node in needed_for(model._graph.nodes, scored) for name in node.inputs}
    reached.update(scored)
    trainable = model.trainable
    plan.trained.extend(name for name in trainable if name in reached and name in lowered.stored)
    handed = [(), *crossings(divided, sources)]
    for index, stage_ops in enumerate(divided):
        used = dict.fromkeys(name for op in stage_ops for name in op.inputs)
        stored = {name: lowered.stored[name] for name in used if name in lowered.stored}
        for name in stored:
            plan.holders.setdefault(name, []).append(index)
        weights = {name: stored[name] for name in plan.trained if name in stored}
        receives, sends = handed[index : index + 2]
        backward = []
        if request.backward:
            backward = _backward_ops(stage_ops, weights, receives, sends, watched)
        plan.stages.append(_stage(index, stage_ops, backward, stored, receives, sends))
    return plan


def _check_names(request: Request, others: Sequence[str]) -> None:
    graph = request.model._graph
    graph.require([*others, *request.anchors, *request.gradients, *request.serialize])
    made_by = producers(graph.nodes)
    for name, how in request.serialize.items():
        if name not in made_by or not made_by[name].is_a("MatMul"):
            raise ValueError(f"cannot serialize {name!r}, which is not the result of a MatMul")
        check_shapes(name, how, [graph.tensors[each].shape for each in made_by[name].inputs])
    for name in pinned_tensors(request.stages)[1]:
        if name not in made_by:
            raise ValueError(f"cannot give {name!r} a stage: no operation computes it")
    for name in request.gradients:
        dtype = graph.tensors[name].dtype
        if dtype is not None and not dtype.is_floating_point:
            raise ValueError(f"{name!r} has no gradient, since it holds {dtype}")
        if name in request.model._constants:
            raise ValueError(f"{name!r} has no gradient, since it is a constant; make it trainable")


def _surviving(request: Request, pins: Mapping[str, int]) -> list[str]:
    """The pinned tensors that fusion must leave. Those inside a stage may go."""
    if len(set(pins.values())) == len(pins):
        return list(pins)
    inside = set(pins)
    for node in request.model._graph.nodes:
        stages = {pins.get(name) for name in node.outputs[:1]}
        inside -= {name for name in node.inputs if {pins.get(name)} != stages}
    return [name for name in pins if name not in inside]


def _with_splits(ops: Sequence[Op], splits: Mapping[str, Serialization]) -> list[Op]:
    return [
        piece
        for op in ops
        for piece in (serialized(op, splits[op.outputs[0]]) if op.outputs[0] in splits else [op])
    ]


def _with_watches(ops: Sequence[Op], watched: Sequence[str], sources: set[str]) -> list[Op]:
    """A tensor is watched where it is computed, and a weight or input wherever it is used."""

    def watches(names: Sequence[str]) -> list[Op]:
        return [single("Watch", [n], n, _watch) for n in dict.fromkeys(names) if n in watched]

    result = watches([name for op in ops for name in op.inputs if name in sources])
    for op in ops:
        result += [op, *watches(op.outputs)]
    return result


def _watch(tensor: Tensor) -> Tensor:
    if not tensor.requires_grad:
        return tensor.detach().requires_grad_()
    alias = tensor.view_as(tensor)
    alias.retain_grad()
    return alias


def _add_anchor(stages: Sequence[list[Op]], name: str, value: str, device: torch.device) -> None:
    # A copy, since the value may be a view of a weight or of a buffer that is used again.
    anchor = single("Anchor", [value], ANCHOR + name, lambda x: x.detach().to(device, copy=True))
    for ops in stages:
        for index, op in enumerate(ops):
            if value in op.outputs or value in op.inputs:
                ops.insert(index + 1, anchor)
                return
    stages[-1].append(anchor)


def _backward_ops(
    forward: Sequence[Op],
    weights: Mapping[str, Tensor],
    receives: Sequence[str],
    sends: Sequence[str],
    watched: Mapping[str, str],
) -> list[Op]:
    """Autograd over one stage. It starts at the loss, or at the next stage's gradients."""
    roots, seeds = list(sends), [GRADIENT + name for name in sends]
    if any(LOSS in op.outputs for op in forward):
        roots, seeds = [*roots, LOSS], [*seeds, LOSS_SCALE]

    def backward(*values: Tensor) -> list[Tensor | None]:
        count = len(roots)
        starts = [
            (root, seed.to(root))
            for root, seed in zip(values[:count], values[count : 2 * count], strict=True)
            if seed is not None and root.requires_grad
        ]
        if starts:
            torch.autograd.backward([root for root, _ in starts], [seed for _, seed in starts])
        return [leaf.grad for leaf in (*values[2 * count :], *weights.values())]

    outputs = (*(GRADIENT + name for name in receives), *(ACCUMULATED + name for name in weights))
    ops = [Op("Backward", "autograd", (*roots, *seeds, *receives), outputs, backward)]
    here = {op.outputs[0] for op in forward if op.type == "Watch"}
    return ops + [
        single("Anchor", [value, LOSS_SCALE], ANCHOR + GRADIENT + name, _unscaled_gradient)
        for name, value in watched.items()
        if value in here
    ]


def _unscaled_gradient(tensor: Tensor, scale: Tensor) -> Tensor:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    gradient = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
    return gradient.to(wide) / scale.to(gradient.device)


def _stage(
    index: int,
    forward: Sequence[Op],
    backward: Sequence[Op],
    stored: dict[str, Tensor],
    receives: tuple[str, ...],
    sends: tuple[str, ...],
) -> Stage:
    forward = [*(single("Receive", [name], name, _cut) for name in receives), *forward]
    made = [name for op in (*forward, *backward) for name in op.outputs]
    reports = tuple(name for name in made if name == LOSS or name.startswith(ANCHOR))
    read_later = [name for op in backward for name in op.inputs]
    returned = [GRADIENT + name for name in receives]
    return Stage(
        Program(forward, [*reports, *sends, *read_later], phase="forward", stage=index),
        Program(backward, [*reports, *returned], phase="backward", stage=index),
        stored,
        receives,
        sends,
        reports,
    )


def _cut(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
