"""Divides a model's weights among a pipeline's processes, so that each holds only what it uses.

The record of who holds what belongs to the model, so that several plans and sessions can share it:
a weight goes to whichever stage runs it next. No copy is ever stale. In place of a weight that it
lacks, a process has one NaN, expanded to the weight's shape. All processes make the same calls.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch

from pumice.graph._model import Model
from pumice.graph._train.processes import Processes

_HOST = torch.device("cpu")


def aim_at(model: Model, device: torch.device) -> None:
    """Makes `device` the model's, and moves no weight there yet."""
    for name, probe in list(model.named_buffers(recurse=False)):
        if (name,) not in model._paths.values():
            setattr(model, name, probe.to(device))


class Division:
    def __init__(self, model: Model, processes: Processes) -> None:
        self._model, self._processes = model, processes
        self._everyone = list(range(processes.count))

    def arrange(self, users: Mapping[str, Sequence[int]]) -> None:
        """Leaves a weight with its `users` alone, and one that has none with a single process."""
        for name in self._model._paths:
            if name in users:
                self._place(name, users[name], self._model.device)
            else:
                self._place(name, self._holders(name)[:1], None)

    def gather(self) -> None:
        self.arrange(dict.fromkeys(self._model._paths, self._everyone))

    @contextlib.contextmanager
    def whole_on_first(self) -> Iterator[None]:
        """Lends the first process what it lacks, on the host, since a card may be too small."""
        before = {name: self._holders(name) for name in self._model._paths}
        for name, holders in before.items():
            self._place(name, sorted({0, *holders}), None)
        try:
            yield
        finally:
            for name, holders in before.items():
                self._place(name, holders, None)

    def _holders(self, name: str) -> list[int]:
        return self._model._holders.get(name, self._everyone)

    @torch.inference_mode(False)
    def _place(self, name: str, wanted: Sequence[int], device: torch.device | None) -> None:
        """With no `device`, a copy stays where it is, and a new one lies on the host."""
        model, rank, holders = self._model, self._processes.rank, self._holders(name)
        weight = model._tensor(name)
        if not set(wanted).issubset(holders):
            if rank == holders[0]:
                message = weight.detach().to(model.device).contiguous()
            else:
                message = torch.empty(weight.shape, dtype=weight.dtype, device=model.device)
            self._processes.broadcast(message, holders[0])
            if rank in wanted and rank not in holders:
                weight.data = message.to(device or _HOST)
        if rank in wanted:
            model._absent.discard(name)
            if device is not None and weight.device != device:
                weight.data = weight.detach().to(device)
        elif rank in holders:
            model._absent.add(name)
            nothing = torch.full((), torch.nan, dtype=weight.dtype, device=_HOST)
            weight.data = nothing.expand(weight.shape)
        model._holders[name] = list(wanted)
