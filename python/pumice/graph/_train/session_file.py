"""Writes and reads a training session's file. docs/sessions.md gives the format."""

import contextlib
import functools
import hashlib
import os
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pumice._files import replacing
from pumice.graph._model import Model
from pumice.graph._train.optimizers import Optimizer
from pumice.graph._train.updates import State, Updater
from pumice.optim.checkpoint.common import check_tensor

_FORMAT = "pumice.graph.TrainingSession"
_VERSION = 2


@dataclass(frozen=True)
class Progress:
    steps: int
    seed: int
    loss_scale: float
    extra: Mapping[str, Any]


@dataclass(frozen=True)
class Contents:
    optimizer: Optimizer
    weights: dict[str, Tensor]
    states: dict[str, State]
    progress: Progress


def digest(value: Any) -> str:
    """Of tensors and built-in values. It refuses what `weights_only` would not load again."""
    summary = hashlib.sha256()

    def add(each: Any) -> None:
        if isinstance(each, Tensor):
            summary.update(f"{each.dtype}{list(each.shape)}".encode())
            summary.update(each.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        elif type(each) in (dict, OrderedDict):
            add(sorted(each.items(), key=lambda item: repr(item[0])))
        elif type(each) in (list, tuple, torch.Size):
            summary.update(f"[{len(each)}]".encode())
            for item in each:
                add(item)
        elif each is None or type(each) in (bool, int, float, str):
            summary.update(f"{each!r},".encode())
        else:
            raise ValueError(
                "a session file holds only tensors, numbers, strings, lists and dicts, "
                f"not {type(each).__name__}"
            )

    add(value)
    return summary.hexdigest()


class SessionFile:
    def __init__(self, model: Model, updater: Updater, statistics: Mapping[str, Tensor]) -> None:
        self._model, self._updater = model, updater
        self._changing = {**model.trainable, **statistics}

    @functools.cached_property
    def model_digest(self) -> str:
        """Of what training leaves as it is, so that an exported model counts as the same."""
        nodes = [node for node in self._model._graph.nodes if not node.is_a("Constant", "Identity")]
        changing = {*self._changing, *self._model._ties}
        frozen = {n: each for n, each in self._model._initializers().items() if n not in changing}
        return digest([sorted((node.op_type, node.outputs) for node in nodes), frozen])

    def write(
        self, path: str | os.PathLike[str], states: Mapping[str, State], progress: Progress
    ) -> None:
        self._model._check_destination(path)
        self._model._require_finite()
        optimizer = self._updater.optimizer
        contents = {
            "format": _FORMAT,
            "version": _VERSION,
            "model": self.model_digest,
            "optimizer": type(optimizer).__name__,
            "settings": dict(vars(optimizer)),
            "weights": {name: each.detach().cpu() for name, each in self._changing.items()},
            "states": dict(states),
            "progress": vars(progress) | {"extra": dict(progress.extra)},
        }
        contents["sha256"] = digest(contents)
        with replacing(path) as file:
            torch.save(contents, file)

    def read(self, path: str | os.PathLike[str], model_digest: str) -> Contents:
        where = os.fspath(path)
        saved = _verified(where)
        own = self._updater.optimizer
        if saved["optimizer"] != type(own).__name__:
            raise ValueError(
                f"{where} holds the state of {saved['optimizer']}, not of {type(own).__name__}"
            )
        weights = saved["weights"]
        if differing := sorted(weights.keys() ^ self._changing.keys()):
            raise ValueError(
                f"{where} is from a session that trains other weights: only one of the two "
                f"trains {differing[0]!r}"
            )
        for name, weight in self._changing.items():
            check_tensor(where, name, weights[name], weight.shape, weight.dtype)
        if saved["model"] != model_digest:
            raise ValueError(f"{where} is from another model: operators or frozen weights differ")

        optimizer = own._changed(saved["settings"])
        settings = self._updater.resolved(optimizer)
        if any(settings[n].state_bits != s.state_bits for n, s in self._updater.settings.items()):
            raise ValueError(f"{where} is from a session with other state_bits")
        states = saved["states"]
        if saved["version"] == 1:
            states = {n: self._updater.upgraded(n, settings[n], s) for n, s in states.items()}
        for name, state in states.items():
            fresh = self._updater.fresh_state(name, settings[name], torch.device("meta"))
            for key in fresh.keys() & state.keys():
                check_tensor(
                    where, f"{name}'s {key}", state[key], fresh[key].shape, fresh[key].dtype
                )
        return Contents(optimizer, weights, states, Progress(**saved["progress"]))


def _verified(path: str) -> dict[str, Any]:
    damaged = ValueError(f"{path} is damaged, or is no file of a training session")
    with open(path, "rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # the type depends on where the damage is
            raise damaged from None
    if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
        raise damaged
    if saved.get("version") not in (1, _VERSION):
        raise ValueError(
            f"{path} has format version {saved.get('version')!r}, but this Pumice reads up to "
            f"version {_VERSION}; upgrade Pumice"
        )
    # torch does not verify the archive's own checksums.
    with contextlib.suppress(ValueError, RuntimeError, TypeError):
        if saved.pop("sha256", None) == digest(saved):
            return saved
    raise damaged
