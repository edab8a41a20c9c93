"""Finds a checkpoint's truncated or altered files, and tells every rank."""

import json
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from pumice.distributed._replicas import assign_owners

RECORD = "pumice-checksums.json"
_FORMAT_VERSION = 1
_CHUNK_BYTES = 1 << 22
_DOS_DIRECTORY = 0x10

# A file's size and CRC-32.
_Sums = dict[str, dict[str, int]]


def record(folder: Path, sizes: dict[str, int]) -> None:
    """Every rank calls this, with the same files."""
    files = _measure(folder, sizes)
    if unseen := sorted(sizes.keys() - files.keys()):
        raise OSError(f"new_checkpoint: expected every rank to see {folder / unseen[0]}")
    text = json.dumps({"version": _FORMAT_VERSION, "files": files}, indent=1)
    on_first_rank(lambda: (folder / RECORD).write_text(text))


def verify(op: str, folder: Path) -> None:
    """Every rank calls this."""
    expected: _Sums = on_first_rank(lambda: _read_record(op, folder / RECORD))
    found = _measure(folder, {name: each["size"] for name, each in expected.items()})
    for name, sums in expected.items():
        if (got := found.get(name, "no file")) != sums:
            raise ValueError(f"{op}: {folder / name} is damaged: expected {sums}, got {got}")


def check_archive(op: str, path: Path) -> None:
    """Verifies the CRC-32s that torch.save writes and torch.load ignores."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            # torch.serialization.set_crc32_options(False) leaves them all zero.
            altered = archive.testzip() if any(each.CRC for each in entries) else None
    except Exception as error:  # The type depends on where the damage is.
        raise ValueError(f"{op}: {path} is damaged or missing: {error}") from error
    # torch.load gives uninitialized memory for an entry that is flagged as a directory.
    flagged = (each.filename for each in entries if each.external_attr & _DOS_DIRECTORY)
    if altered := altered or next(flagged, None):
        raise ValueError(f"{op}: {path} is damaged: its entry {altered} has been altered")


def on_each_rank(action: Callable[[], Any]) -> list[Any]:
    """Every rank gets all the results, or the first error."""
    try:
        outcome = action()
    except (OSError, ValueError) as error:
        outcome = error
    outcomes = [outcome]
    if dist.is_initialized():
        outcomes = [None] * dist.get_world_size()
        dist.all_gather_object(outcomes, outcome)
    for each in outcomes:
        if isinstance(each, Exception):
            raise each
    return outcomes


def on_first_rank(action: Callable[[], Any]) -> Any:
    """Every rank gets the result, or the error."""
    return on_each_rank(action if rank_and_count()[0] == 0 else lambda: None)[0]


def rank_and_count() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _measure(folder: Path, sizes: dict[str, int]) -> _Sums:
    """Each file is read by one rank. Those that are missing are left out."""
    rank, count = rank_and_count()
    owners = assign_owners(list(sizes.values()), count)
    own = [name for name, owner in zip(sizes, owners, strict=True) if owner == rank]
    shares = on_each_rank(lambda: {name: _sums_of(folder / name) for name in own})
    return dict(sorted(each for share in shares for each in share.items() if each[1]))


def _sums_of(path: Path) -> dict[str, int] | None:
    if not path.is_file():
        return None
    size = crc = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return {"size": size, "crc32": crc}


def _read_record(op: str, path: Path) -> _Sums:
    try:
        saved = json.loads(path.read_bytes())
        if (version := saved["version"]) == _FORMAT_VERSION:
            return {
                name: {"size": int(each["size"]), "crc32": int(each["crc32"])}
                for name, each in saved["files"].items()
            }
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{op}: {path} is damaged or missing: {error!r}") from error
    raise ValueError(f"{op}: expected {path} to be of version {_FORMAT_VERSION}, got {version!r}")
