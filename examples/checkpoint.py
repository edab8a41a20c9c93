"""Saves and restores a run: its settings, weights, optimizer state and history."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from common import InputError, replacing

FORMAT = 1


@dataclass(frozen=True)
class Settings:
    """All that decides a run's result. `text` is a digest."""

    model: str
    text: str
    steps: int
    batch_size: int
    context: int
    lr: float
    seed: int


@dataclass
class History:
    training_loss: list[float] = field(default_factory=list)
    validation_loss: dict[int, float] = field(default_factory=dict)
    step_seconds: list[float] = field(default_factory=list)
    state_bytes: int = 0


def save(
    path: Path,
    settings: Settings,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    history: History,
) -> None:
    """The previous checkpoint stays whole until the new one is on the disk."""
    contents = {
        "format": FORMAT,
        "settings": asdict(settings),
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "history": asdict(history),
    }
    with replacing(path) as file:
        torch.save(contents, file)


def restore(
    path: Path, settings: Settings, model: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> History:
    """Without a checkpoint, changes nothing and returns an empty history."""
    if not path.exists():
        return History()
    contents = read(path, settings)
    model.load_state_dict(contents["model"])
    optimizer.load_state_dict(contents["optimizer"])
    return History(**contents["history"])


def read(path: Path, settings: Settings, mmap: bool = False) -> dict[str, Any]:
    """Refuses a file that is damaged, or that a run with other settings wrote."""
    advice = "choose another --out, or discard it with --restart"
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # the type depends on where the damage is
        raise InputError(f"{path} is damaged or is not a checkpoint; {advice}") from error
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise InputError(f"{path} is not a checkpoint of this program; {advice}")
    differences = [
        f"{key} was {contents['settings'][key]} and is now {value}"
        for key, value in asdict(settings).items()
        if contents["settings"][key] != value
    ]
    if differences:
        raise InputError(f"{path} is from other settings ({', '.join(differences)}); {advice}")
    return contents
