"""What the examples share."""

import math
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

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
def handling(number: signal.Signals, handler: Callable[[int, Any], object]) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def sigterm_as_ctrl_c() -> AbstractContextManager[None]:
    """Job schedulers, containers and torchrun stop a program with SIGTERM."""
    return handling(signal.SIGTERM, signal.default_int_handler)


def warmup_and_decay(step: int, steps: int) -> float:
    """Rises to 1 over the first tenth of the steps, then falls in a line towards 0."""
    warmup = math.ceil(steps / 10)
    return min(step / warmup, (steps + 1 - step) / (steps + 1 - warmup))
