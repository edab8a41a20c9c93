"""Runs a plan with one process for each stage, on torch.distributed.pipelining.

torch schedules the micro-batches and moves the messages; the plan's own programs compute. All that
crosses a boundary travels as the bytes of one tensor, and its gradient as another of that size. So
integers, tensors that only pass through and frozen stages need no case of their own.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import pipelining

from pumice.graph._train import passes
from pumice.graph._train.passes import Reports, Work
from pumice.graph._train.plan import GRADIENT, Values
from pumice.graph._train.processes import Processes
from pumice.graph._train.session_file import digest

_ALIGNMENT = 16
# Schedules for this many shapes of batch are kept, each with its buffers.
_CACHED = 8


@dataclass(frozen=True)
class _Slot:
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @staticmethod
    def of(tensor: Tensor) -> "_Slot":
        return _Slot(tuple(tensor.shape), tensor.dtype, tensor.device, tensor.requires_grad)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Layout:
    """Where each of a boundary's tensors lies in its message."""

    def __init__(self, example: Values, device: torch.device) -> None:
        self.slots = {name: _Slot.of(tensor) for name, tensor in example.items()}
        self._device = device
        self._starts = {}
        self._size = _ALIGNMENT
        for name, slot in self.slots.items():
            self._starts[name] = self._size
            self._size += -(-slot.bytes // _ALIGNMENT) * _ALIGNMENT

    def blank(self) -> Tensor:
        return torch.zeros(self._size // 4, dtype=torch.float32, device=self._device)

    def packed(self, values: Values, prefix: str = "") -> Tensor:
        message = self.blank()
        for name in self.slots:
            if (value := values[prefix + name]) is not None:
                self._view(message, name).copy_(value.detach())
        return message

    def tensors(self, message: Tensor) -> Values:
        return {
            name: self._view(message, name).to(slot.device).requires_grad_(slot.requires_grad)
            for name, slot in self.slots.items()
        }

    def gradients(self, message: Tensor) -> Values:
        return {
            GRADIENT + name: self._view(message, name) if slot.requires_grad else None
            for name, slot in self.slots.items()
        }

    def _view(self, message: Tensor, name: str) -> Tensor:
        start, slot = self._starts[name], self.slots[name]
        part = message.detach().view(torch.uint8)[start : start + slot.bytes]
        return part.view(slot.dtype).view(slot.shape)


class _StageModule(torch.nn.Module):
    """One stage, for batches of one shape. After a failure it sends zeros, so nobody waits."""

    def __init__(self, index: int, incoming: _Layout, outgoing: _Layout) -> None:
        super().__init__()
        self._index, self._incoming, self._outgoing = index, incoming, outgoing
        self._ensures_backward = torch.zeros((), requires_grad=True)

    def begin(self, work: Work) -> None:
        self._work, self._stage = work, work.plan.stages[self._index]
        self._started = 0
        self._pending: dict[int, Values] = {}
        self._reports: dict[int, Reports] = {}
        self._failure: Exception | None = None

    def finish(self) -> list[Reports]:
        reports, self._reports = self._reports, {}
        self._pending.clear()
        if self._failure is not None:
            raise self._failure
        return [{k: v.cpu() for k, v in reports[micro].items()} for micro in sorted(reports)]

    def forward(self, message: Tensor) -> Tensor:
        self._started += 1
        sent: Tensor = _Pass.apply(message, self._ensures_backward, self, self._started - 1)
        return sent

    def forth(self, micro: int, message: Tensor) -> Tensor:
        def run() -> Tensor:
            values = self._work.forward(self._index, micro, self._incoming.tensors(message))
            for name, slot in self._outgoing.slots.items():
                if _Slot.of(values[name]).shape != slot.shape:
                    raise ValueError(f"{name!r} cannot cross stages: its shape depends on the data")
            if self._work.plan.trains:
                self._pending[micro] = values
            else:
                self._reports[micro] = passes.reports_of(self._stage, values)
            return self._outgoing.packed(values)

        return self._guarded(run, micro, self._outgoing)

    def back(self, micro: int, message: Tensor) -> Tensor:
        def run() -> Tensor:
            values = self._pending.pop(micro) | self._outgoing.gradients(message.contiguous())
            self._stage.backward.run(values)
            self._reports[micro] = passes.reports_of(self._stage, values)
            return self._incoming.packed(values, GRADIENT)

        return self._guarded(run, micro, self._incoming)

    def _guarded(self, run: Callable[[], Tensor], micro: int, layout: _Layout) -> Tensor:
        if self._failure is None and micro < len(self._work.feeds):
            try:
                return run()
            except Exception as error:
                self._failure = error
        return layout.blank()


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: Tensor, _: Tensor, stage: _StageModule, micro: int) -> Tensor:
        ctx.stage, ctx.micro = stage, micro
        return stage.forth(micro, message)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.stage.back(ctx.micro, gradient), None, None, None


# The last is how many micro-batches the schedule takes, idle ones included.
_Scheduled = tuple[_StageModule, Any, int]


class Pipeline:
    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._schedules: dict[Any, _Scheduled] = {}

    def run(self, work: Work) -> list[Reports]:
        """Every process gives the same micro-batches, and gets all stages' reports."""
        count, rank = len(work.feeds), self._processes.rank
        # Otherwise one stage's inputs would silently meet another's labels.
        if len(set(self._processes.gathered(digest(list(work.feeds))))) > 1:
            raise ValueError("every process of a pipeline must be given the same batch")
        shapes = {tuple(sorted((k, v.shape) for k, v in each.items())) for each in work.feeds}
        if len(shapes) > 1:
            raise ValueError("across processes, a step's micro-batches must have equal shapes")
        key = (work.plan, count, *shapes)
        if key not in self._schedules:
            handed = [{}, *passes.rehearse(work, self._processes)[1]]
            self._schedules[key] = self._processes.agreed(lambda: self._schedule(work, handed))
            if len(self._schedules) > _CACHED:
                del self._schedules[next(iter(self._schedules))]
        module, schedule, turns = self._schedules[key]

        module.begin(work)
        start = [_Layout({}, work.device).blank().repeat(turns)] if rank == 0 else []
        target = torch.zeros(turns) if work.plan.trains else None
        with torch.set_grad_enabled(work.plan.trains):
            schedule.step(*start, target=target)
        stages = self._processes.gathered(self._processes.agreed(module.finish))
        return [
            {name: value.to(work.device) for name, value in passes.merged(each).items()}
            for each in zip(*stages, strict=True)
        ]

    def _schedule(self, work: Work, handed: Sequence[Values]) -> _Scheduled:
        rank, stages = self._processes.rank, self._processes.count
        incoming, outgoing = (_Layout(each, work.device) for each in handed[rank : rank + 2])
        module = _StageModule(rank, incoming, outgoing)
        trains, count = work.plan.trains, len(work.feeds)
        stage = pipelining.PipelineStage(
            module,
            rank,
            stages,
            work.device,
            input_args=(incoming.blank().requires_grad_(trains and rank > 0),),
            output_args=(outgoing.blank().requires_grad_(trains),),
        )
        # 1F1B holds the fewest activations, but needs a micro-batch for each stage.
        fills = trains and count >= stages
        kind = pipelining.Schedule1F1B if fills else pipelining.ScheduleGPipe
        # The real loss is part of the last stage. This one only makes torch call backward.
        loss = (lambda message, _: message.sum()) if trains else None
        try:
            return module, kind(stage, count, loss_fn=loss, scale_grads=False), count
        except ValueError:
            if count >= stages:
                raise
        # torch 2.10 wants a micro-batch for each stage under GPipe too. Idle ones carry zeros.
        return module, kind(stage, stages, loss_fn=loss, scale_grads=False), stages
