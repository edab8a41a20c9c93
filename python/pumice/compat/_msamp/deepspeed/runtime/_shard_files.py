"""An FP8Optimizer's files in a DeepSpeed checkpoint.

They stand apart from the engine's own file, which may hold any object and so cannot be read safely.
"""

import os
import re
import shutil
from pathlib import Path
from typing import Any

import torch

from pumice._files import replacing
from pumice.distributed._internal import check_archive, on_each_rank

MODEL_SUFFIX = "_model_states.pt"
_OP = "load_checkpoint"
_NAME = re.compile(r"fp8_optimizer_\d+_of_(\d+)\.pt")


def write(folder: Path, state: dict[str, Any], rank: int, count: int) -> None:
    with replacing(_path(folder, rank, count)) as file:
        torch.save(state, file)


def carry_over_others(old: Path, new: Path) -> None:
    """Whatever else the user keeps under a tag outlives a new save under it."""

    def saved_files(folder: str, names: list[str]) -> list[str]:
        ours = (name for name in names if _NAME.fullmatch(name) or name.endswith(MODEL_SUFFIX))
        return list(ours) if Path(folder) == old else []

    def link(source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError:  # Not every file system has links.
            shutil.copy2(source, target)

    if old.is_dir():
        shutil.copytree(old, new, True, saved_files, link, dirs_exist_ok=True)


def read(folder: Path, rank: int, count: int) -> list[dict[str, Any]]:
    """This rank's own shard if there are `count` of them, and otherwise all."""
    counts = set(_counts(folder).values())
    if not counts:
        raise ValueError(
            f"{_OP}: {folder} has no fp8_optimizer_*.pt; pass load_module_only=True to take only "
            "the weights"
        )
    if len(counts) > 1:
        raise ValueError(f"{_OP}: {folder} mixes saves by {sorted(counts)} ranks")
    [saved_count] = counts
    ranks = [rank] if saved_count == count else range(saved_count)
    paths = [_path(folder, each, saved_count) for each in ranks]
    for path in paths:
        check_archive(_OP, path)
    # Mapped, so that a rank holds only what it keeps.
    return [torch.load(path, "cpu", weights_only=True, mmap=True) for path in paths]


def check_one_save(shards: list[dict[str, Any]]) -> None:
    """Every rank calls this. Machines that share no disk cannot replace a tag at one moment."""
    by_rank = on_each_rank(lambda: {shard["cur_iter"] for shard in shards})
    if len(steps := set().union(*by_rank)) > 1:
        raise ValueError(
            f"{_OP}: the optimizer's shards were saved at steps {sorted(steps)}, so they are of "
            "different saves; load another tag"
        )


def _path(folder: Path, rank: int, count: int) -> Path:
    return folder / f"fp8_optimizer_{rank}_of_{count}.pt"


def _counts(folder: Path) -> dict[Path, int]:
    matches = (_NAME.fullmatch(path.name) for path in folder.iterdir())
    return {folder / match[0]: int(match[1]) for match in matches if match}
