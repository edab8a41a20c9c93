"""The operations of a plan that lead from a model's tensors to its loss."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from pumice.graph._ir import Node, producers
from pumice.graph._model import Model
from pumice.graph._ops import build
from pumice.graph._train import losses
from pumice.graph._train.plan import Op, single

LOSS = "Loss___"
_LOGITS = "Logits___"
_ON_LOGITS = (*losses.BY_CLASS, "binary_cross_entropy")
_REARRANGING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")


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
    logits = _logits_op(model, loss, outputs[0], watched) if loss.function in _ON_LOGITS else None
    ops = [] if logits is None else [logits]
    read = list(outputs if logits is None else logits.inputs)
    read += [name for name in targets if name in model._graph.tensors]
    outputs = outputs if logits is None else logits.outputs
    name = loss.function if isinstance(loss.function, str) else "function"

    def run(*tensors: Tensor) -> Tensor:
        return _scalar(name, losses.compute(loss, *tensors))

    ops.append(single("Loss", [*outputs, *targets], LOSS, run, function=name))
    return ops, read, [name for name in targets if name not in model._graph.tensors]


def _logits_op(model: Model, loss: losses.Loss, output: str, watched: Sequence[str]) -> Op | None:
    """For a model that ends in probabilities, which would otherwise be squashed twice.

    Small probabilities underflow and their gradients overflow, so the scores before them serve,
    unless they belong to the other kind of loss or a gradient in between is `watched`.
    """
    made_by = producers(model._graph.nodes)
    last, after = made_by.get(output), list[Node]()
    while last is not None and last.is_a("Identity", "Cast", *_REARRANGING):
        after.insert(0, last)
        last = made_by.get(last.inputs[0])
    if last is None or not last.is_a("Softmax", "Sigmoid"):
        return None
    binary = loss.function not in losses.BY_CLASS
    if binary != last.is_a("Sigmoid") or any(each.outputs[0] in watched for each in (last, *after)):
        inverse = losses.log_of_odds if binary else losses.log_of_probabilities
        return single("Logits", [output], _LOGITS, inverse)
    logs = None if binary else build(replace(last, op_type="LogSoftmax"), model._target(False))
    moves = [node for node in after if node.is_a(*_REARRANGING)]

    def run(scores: Tensor, *moved: Tensor) -> Tensor:
        if logs is not None:
            scores = logs(losses.widened(scores))
        for node, like in zip(moves, moved, strict=True):
            if node.is_a("Transpose"):
                scores = scores.permute(node.attributes.get("perm") or [*range(like.ndim)][::-1])
            scores = scores.reshape(like.shape)
        return scores

    return single("Logits", [last.inputs[0], *(node.outputs[0] for node in moves)], _LOGITS, run)


def _scalar(name: str, loss: Tensor) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        got = f"{loss.dtype} of shape {list(loss.shape)}" if isinstance(loss, Tensor) else loss
        raise ValueError(f"expected the loss {name!r} to be one floating-point number, got {got}")
    return losses.widened(loss.reshape(()))
