"""The operations of a plan that lead from a model's tensors to its loss."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from pumice.graph._ir import Node, producers
from pumice.graph._model import Model
from pumice.graph._ops import build, definition
from pumice.graph._train import losses
from pumice.graph._train.output_kinds import SCORES, SELECTING, Holds, Reading, reading_of
from pumice.graph._train.plan import Op, single

LOSS = "Loss___"
_LOGITS = "Logits___"


def loss_ops(
    model: Model, loss: str | losses.Loss | None, watched: Sequence[str]
) -> tuple[list[Op], list[str], list[str]]:
    """The operations that lead to LOSS, the model's tensors that they read, and their feeds."""
    if loss is None:
        return [], [], []
    if isinstance(loss, str):
        return [single("Loss", [loss], LOSS, functools.partial(_scalar, loss))], [loss], []
    outputs = losses.outputs_of(loss, list(model.outputs))
    targets = losses.as_names(loss.target)
    reading = _reading(model, loss, outputs[0])
    logits = None if reading == SCORES else _logits_op(model, loss, outputs[0], reading, watched)
    ops = [] if logits is None else [logits]
    read = list(outputs if logits is None else logits.inputs)
    read += [name for name in targets if name in model._graph.tensors]
    outputs = outputs if logits is None else logits.outputs
    name = loss.function if isinstance(loss.function, str) else "function"

    def run(*tensors: Tensor) -> Tensor:
        return _scalar(name, losses.compute(loss, *tensors, is_partial=reading.is_partial))

    ops.append(single("Loss", [*outputs, *targets], LOSS, run, function=name))
    return ops, read, [name for name in targets if name not in model._graph.tensors]


def _reading(model: Model, loss: losses.Loss, output: str) -> Reading:
    if loss.function not in losses.ON_LOGITS or loss.from_logits:
        return SCORES
    reading = reading_of(model, output)
    if loss.from_logits is not None and reading.holds is not Holds.PROBABILITIES:
        return Reading(Holds.PROBABILITIES)
    if reading.holds is Holds.UNCLEAR:
        raise ValueError(
            f"{loss.function}: {output!r} is computed from a Softmax, Sigmoid or Exp, and may hold "
            "probabilities or scores. Give Loss from_logits=False (--no-from-logits) for "
            "probabilities, or from_logits=True (--from-logits) for scores."
        )
    return reading


def _logits_op(
    model: Model, loss: losses.Loss, output: str, reading: Reading, watched: Sequence[str]
) -> Op | None:
    """Undoes the model's own squashing: gives logarithms for classes, and otherwise log-odds.

    Small probabilities underflow and their gradients overflow, so the scores before them serve,
    unless they belong to the other kind of loss or a gradient in between is `watched`.
    """
    binary = loss.function not in losses.BY_CLASS
    if reading.holds is Holds.LOGARITHMS:
        return single("Logits", [output], _LOGITS, losses.log_of_odds_of_log) if binary else None
    made_by = producers(model._graph.nodes)
    name, path = output, list[tuple[Node, str]]()
    while name in made_by and made_by[name].is_a(*SELECTING):
        path.insert(0, (made_by[name], name))
        name = made_by[name].inputs[0]
    last = made_by.get(name)
    passed = {name, *(result for _, result in path)}
    if last is None or not last.is_a("Sigmoid" if binary else "Softmax") or passed & {*watched}:
        inverse = losses.log_of_odds if binary else losses.log_of_probabilities
        return single("Logits", [output], _LOGITS, inverse)

    target, constants = model._target(False), model._constants
    logs = None if binary else build(replace(last, op_type="LogSoftmax"), target)
    moves = [(n, build(n, target), result) for n, result in path if not n.is_a("Cast", "CastLike")]
    # Constant shapes and axes stay on the host. The plan computes the other operands.
    others = [
        name
        for node, _, _ in moves
        for slot, name in enumerate(node.inputs)
        if slot and name and not (name in constants and slot in definition(node).host)
    ]

    def run(scores: Tensor, *given: Tensor) -> Tensor:
        values = dict(zip(others, given, strict=True))
        scores = scores if logs is None else logs(losses.widened(scores))
        for node, kernel, result in moves:
            moved = kernel(scores, *(values.get(n, constants.get(n)) for n in node.inputs[1:]))
            scores = moved[node.outputs.index(result)] if len(node.outputs) > 1 else moved
        return scores

    return single("Logits", [last.inputs[0], *others], _LOGITS, run)


def _scalar(name: str, loss: Tensor) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        got = f"{loss.dtype} of shape {list(loss.shape)}" if isinstance(loss, Tensor) else loss
        raise ValueError(f"expected the loss {name!r} to be one floating-point number, got {got}")
    return losses.widened(loss.reshape(()))
