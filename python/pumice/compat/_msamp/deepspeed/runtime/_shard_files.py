"""An FP8Optimizer's files in a DeepSpeed checkpoint.

They stand apart from the engine's own file, which may hold any object and so cannot be read safely.
"""

import re
from pathlib import Path
from typing import Any

import torch

from pumice._files import replacing
from pumice.distributed._internal import check_archive, on_each_rank

_OP = "load_checkpoint"
_NAME = re.compile(r"fp8_optimizer_\d+_of_(\d+)\.pt")


def write(folder: Path, state: dict[str, Any], rank: int, count: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(_path(folder, rank, count)) as file:
        torch.save(state, file)
    # An earlier save under this tag may have had another number of shards.
    for path, saved_count in _counts(folder).items():
        if saved_count != count:
            path.unlink(missing_ok=True)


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
    """Every rank calls this. Each file is replaced whole, but not all of them at once."""
    by_rank = on_each_rank(lambda: {shard["cur_iter"] for shard in shards})
    if len(steps := set().union(*by_rank)) > 1:
        raise ValueError(
            f"{_OP}: the optimizer's shards were saved at steps {sorted(steps)}, as when a save "
            "over an earlier one is interrupted; load another tag"
        )


def _path(folder: Path, rank: int, count: int) -> Path:
    return folder / f"fp8_optimizer_{rank}_of_{count}.pt"


def _counts(folder: Path) -> dict[Path, int]:
    matches = (_NAME.fullmatch(path.name) for path in folder.iterdir())
    return {folder / match[0]: int(match[1]) for match in matches if match}
