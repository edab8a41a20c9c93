"""What the examples share."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

MAX_GRAD_NORM = 1.0


class InputError(Exception):
    """Something that the user can put right."""


@contextmanager
def from_the_extra() -> Iterator[None]:
    """For imports of what Pumice itself does not need."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f"this example needs {error.name}: pip install 'pumice[examples]'"
        raise ModuleNotFoundError(advice, name=error.name) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to write. What was at `path` stays whole until the new contents are on the disk."""
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as the latter
        raise InputError(f"cannot write {path}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def warmup_and_decay(step: int, steps: int) -> float:
    """Rises to 1 over the first tenth of the steps, then falls in a line towards 0."""
    warmup = math.ceil(steps / 10)
    return min(step / warmup, (steps + 1 - step) / (steps + 1 - warmup))
