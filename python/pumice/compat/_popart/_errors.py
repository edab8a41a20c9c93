"""PopART reports every fault by one class."""

import contextlib
from collections.abc import Iterator


class popart_exception(Exception):
    pass


def require(holds: object, message: str) -> None:
    if not holds:
        raise popart_exception(message)


@contextlib.contextmanager
def as_popart_errors() -> Iterator[None]:
    """Also serves as a decorator."""
    try:
        yield
    except ValueError as error:
        raise popart_exception(str(error)) from error
