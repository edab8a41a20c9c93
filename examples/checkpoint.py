"""Saves and restores a run: its settings, weights, optimizer state and history."""

import shutil
import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from common import InputError
from pumice import replacing
from pumice.distributed import latest_checkpoint

FORMAT = 3
# In a parallel run's checkpoint: all that is not weights or optimizer state.
RECORD = "run.pt"
ADVICE = "choose another --out, or discard it with --restart"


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
    dtype: str = "float32"
    lean: bool = False


@dataclass
class History:
    training_loss: list[float] = field(default_factory=list)
    validation_loss: dict[int, float] = field(default_factory=dict)
    step_seconds: list[float] = field(default_factory=list)
    state_bytes: int = 0
    peak_bytes: int | None = None


def save(
    path: Path,
    settings: Settings,
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    history: History,
) -> None:
    """The previous checkpoint stays whole until the new one is on the disk."""
    _write(path, settings, history, model=model.state_dict(), optimizer=optimizer.state_dict())


def save_record(
    folder: Path, settings: Settings, history: History, kind: str | None, ranks: int
) -> None:
    _write(folder / RECORD, settings, history, kind=kind, ranks=ranks)


def _write(path: Path, settings: Settings, history: History, **more: Any) -> None:
    contents = {"format": FORMAT, "settings": asdict(settings), "history": asdict(history), **more}
    with replacing(path) as file:
        torch.save(contents, file)


def path_of(out: Path, name: str, parallel: bool) -> Path:
    """A file for one process, and a folder for several."""
    return out / f"{name}.{'shards' if parallel else 'pt'}"


def discard(out: Path, name: str) -> None:
    path_of(out, name, parallel=False).unlink(missing_ok=True)
    if (folder := path_of(out, name, parallel=True)).exists():
        shutil.rmtree(folder)


def check_resumable(out: Path, name: str, settings: Settings, kind: str | None, ranks: int) -> None:
    """Refuses a checkpoint that this run, under an engine of this kind, could not continue."""
    if (file := path_of(out, name, parallel=False)).exists():
        if kind:
            raise InputError(f"{file} is from a run without --parallel; {ADVICE}")
        read(file, settings, mmap=True)
    try:
        folder = latest_checkpoint(path_of(out, name, parallel=True))
    except ValueError as error:
        raise InputError(f"{error}; {ADVICE}") from error
    if folder:
        record = read(folder / RECORD, settings)
        if record["kind"] != kind:
            raise InputError(f"{folder} is from a run with --parallel {record['kind']}; {ADVICE}")
        if kind == "deepspeed" and record["ranks"] != ranks:
            raise InputError(
                f"DeepSpeed needs the world size of {folder}: {record['ranks']}, not {ranks}; "
                f"{ADVICE}"
            )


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


def history_in(path: Path, settings: Settings) -> History:
    """Reads it alone from a run's file or folder."""
    folder = latest_checkpoint(path, verify=False) if path.is_dir() else None
    return History(**read(folder / RECORD if folder else path, settings, mmap=True)["history"])


def _verify(path: Path) -> None:
    """torch.save writes a CRC-32 for each entry of its zip file, but torch.load ignores them."""
    with zipfile.ZipFile(path) as archive:
        # No CRC covers the flag for a directory, under which torch.load would skip an entry.
        if archive.testzip() or any(each.external_attr & 0x10 for each in archive.infolist()):
            raise zipfile.BadZipFile(f"{path} has been altered")


def read(path: Path, settings: Settings, mmap: bool = False) -> dict[str, Any]:
    """Refuses a file that is damaged, or that a run with other settings wrote."""
    try:
        _verify(path)
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except Exception as error:  # the type depends on where the damage is
        raise InputError(f"{path} is damaged or is not a checkpoint; {ADVICE}") from error
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise InputError(f"{path} is not a checkpoint of this version of the program; {ADVICE}")
    differences = [
        f"{key} was {contents['settings'][key]} and is now {value}"
        for key, value in asdict(settings).items()
        if contents["settings"][key] != value
    ]
    if differences:
        raise InputError(f"{path} is from other settings ({', '.join(differences)}); {ADVICE}")
    return contents
