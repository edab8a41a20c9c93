import gc

import pytest

from sparse.devices import default_device  # noqa: F401


@pytest.fixture
def collector_off():
    """A tracer makes so many objects that the search for cycles takes an eighth of its time."""
    gc.disable()
    yield
    gc.enable()
