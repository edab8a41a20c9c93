"""Runs a plan's stages on micro-batches, in this process."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pumice.graph._ops import random
from pumice.graph._train.plan import GRADIENT, Signature, Values
from pumice.graph._train.planner import Plan, Stage
from pumice.graph._train.processes import Processes

Reports = dict[str, Tensor]


@dataclass(frozen=True)
class Work:
    """One call's micro-batches. `seed` differs from call to call.

    `statistics` are the weights that this process's forward passes may change.
    """

    plan: Plan
    feeds: Sequence[Values]
    device: torch.device
    seed: tuple[int, int]
    statistics: Sequence[Tensor]

    def forward(
        self, stage: int, micro: int, received: Values, seen: dict[str, Signature] | None = None
    ) -> Values:
        own = self.plan.stages[stage]
        values = own.stored | self.feeds[micro] | received
        streams = random.streams((*self.seed, micro), every_node=True)
        with streams, torch.set_grad_enabled(self.plan.trains):
            own.forward.run(values, seen)
        return values


def handed_on(stage: Stage, values: Values) -> Values:
    return {name: values[name] for name in stage.sends}


def handed_back(stage: Stage, values: Values) -> Values:
    return {GRADIENT + name: values[GRADIENT + name] for name in stage.receives}


def reports_of(stage: Stage, values: Values) -> Reports:
    return {name: values[name].detach() for name in stage.reports}


def merged(stages: Sequence[Reports]) -> Reports:
    """Two stages report the same name only for their shares of a gradient."""
    result: Reports = {}
    for reports in stages:
        for name, value in reports.items():
            result[name] = result[name] + value if name in result else value
    return result


def run_here(work: Work) -> list[Reports]:
    """A micro-batch goes forth and back before the next starts, which takes the least memory."""
    results = []
    for micro in range(len(work.feeds)):
        passed: list[tuple[Stage, Values]] = []
        for index, stage in enumerate(work.plan.stages):
            received = handed_on(*passed[-1]) if passed else {}
            passed.append((stage, work.forward(index, micro, received)))
        gradients: Values = {}
        for stage, values in reversed(passed if work.plan.trains else []):
            values |= gradients
            stage.backward.run(values)
            gradients = handed_back(stage, values)
        results.append(merged([reports_of(*each) for each in passed]))
    return results


def rehearse(work: Work, processes: Processes | None) -> tuple[dict[str, Signature], list[Values]]:
    """The first micro-batch's forward pass, which keeps no activations and changes nothing.

    Returns every value's type and shape, and what each stage hands on.
    """
    seen: dict[str, Signature] = {}
    handed: list[Values] = [{}]
    for index in range(len(work.plan.stages)):
        run = functools.partial(_rehearse_stage, work, index, handed[-1])
        signatures, sent = run() if processes is None else processes.computed_by(index, run)
        seen |= signatures
        handed.append(
            {
                name: (value if on_host else value.to(work.device)).requires_grad_(requires_grad)
                for name, (value, on_host, requires_grad) in sent.items()
            }
        )
    return seen, handed[1:]


def _rehearse_stage(
    work: Work, index: int, received: Values
) -> tuple[dict[str, Signature], dict[str, tuple[Tensor, bool, bool]]]:
    """What it sends lies on the host, since the next stage may have another card."""
    seen: dict[str, Signature] = {}
    backup = Backup(work.statistics)
    try:
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
            sent = handed_on(work.plan.stages[index], work.forward(index, 0, received, seen))
    finally:
        backup.restore()
    return seen, {n: (t.detach().cpu(), t.is_cpu, t.requires_grad) for n, t in sent.items()}


class Backup:
    """Running statistics as they were, since a forward pass changes them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = list(tensors)
        self._old = torch._foreach_mul(self._tensors, 1) if tensors else []

    def restore(self, condition: Tensor | None = None) -> None:
        for tensor, old in zip(self._tensors, self._old, strict=True):
            tensor.copy_(old if condition is None else torch.where(condition, old, tensor))
