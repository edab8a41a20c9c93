"""A folder of numbered checkpoints, in which one that is half written is never the latest."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from pumice.distributed import _checksums
from pumice.distributed._checksums import on_each_rank, on_first_rank

_COMPLETE = re.compile(r"save-(\d{6,})")
_UNFINISHED = re.compile(r"save-\d{6,}\.partial")


def latest_checkpoint(folder: str | os.PathLike[str], *, verify: bool = True) -> Path | None:
    """The last directory that `new_checkpoint(folder)` completed, if any.

    Every rank calls this: they share the reading, and all raise ValueError if a file is not as it
    was saved. With `verify=False` no file is read, and a rank may call it alone.
    """
    if not verify:
        return _latest(Path(folder))
    name = on_first_rank(lambda: (latest := _latest(Path(folder))) and latest.name)
    if name is None:
        return None
    _checksums.verify("latest_checkpoint", Path(folder, name))
    return Path(folder, name)


@contextlib.contextmanager
def new_checkpoint(folder: str | os.PathLike[str], *, keep: int = 1) -> Iterator[Path]:
    """An empty directory to save into. Every rank enters, and all must see the same `folder`.

    It becomes the latest checkpoint only when every rank has left the block without an error.
    All but the last `keep` are then deleted.
    """
    if not isinstance(keep, int) or keep < 1:
        raise ValueError(f"new_checkpoint: expected keep to be at least 1, got {keep!r}")
    root = Path(folder)
    partial = root / on_first_rank(lambda: _begin(root))
    if not all(on_each_rank(partial.is_dir)):
        raise OSError(f"new_checkpoint: expected every rank to see {partial}; use a shared folder")
    yield partial
    on_each_rank(lambda: None)  # Returns once all have written.
    _checksums.record(partial, on_first_rank(lambda: _written_sizes(partial)))
    on_first_rank(lambda: _commit(partial, keep))


def _latest(root: Path) -> Path | None:
    complete = _complete(root)
    return complete[max(complete)] if complete else None


def _complete(root: Path) -> dict[int, Path]:
    names = (_COMPLETE.fullmatch(name) for name in (os.listdir(root) if root.exists() else ()))
    return {int(name[1]): root / name[0] for name in names if name}


def _begin(root: Path) -> str:
    root.mkdir(parents=True, exist_ok=True)
    for path in root.iterdir():
        if _UNFINISHED.fullmatch(path.name):
            shutil.rmtree(path)
    name = f"save-{max(_complete(root), default=0) + 1:06}.partial"
    (root / name).mkdir()
    return name


def _written_sizes(partial: Path) -> dict[str, int]:
    written = list(partial.rglob("*"))
    # torch.distributed.checkpoint writes its metadata last.
    begun = {path.parent for path in written if path.suffix == ".distcp"}
    finished = {path.parent for path in written if path.name.endswith(".metadata")}
    if not written or begun - finished:
        raise OSError(
            f"new_checkpoint: {partial} is empty or still being written, so the previous "
            "checkpoint stays the latest; wait for async_save's result inside the block"
        )
    # A copy of an earlier checkpoint brings a record along, which is about to be replaced.
    files = [path for path in written if path.is_file() and path != partial / _checksums.RECORD]
    return {path.relative_to(partial).as_posix(): path.stat().st_size for path in files}


def _commit(partial: Path, keep: int) -> None:
    for path in (*partial.rglob("*"), partial):
        _sync(path)
    partial.rename(partial.with_suffix(""))
    _sync(partial.parent)
    for _, old in sorted(_complete(partial.parent).items())[:-keep]:
        # Renamed first, so that what a crash leaves of it does not pass for a checkpoint.
        shutil.rmtree(old.rename(old.with_suffix(".partial")))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
