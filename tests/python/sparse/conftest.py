import pytest

from pumice import _C
from sparse.devices import default_device  # noqa: F401


@pytest.fixture(params=[name for name in _C.cpu_backends() if name != "simt"])
def cpu_backend(request):
    """Runs the test once on each back end that has sparse kernels."""
    previous = _C.cpu_backend()
    _C.set_cpu_backend(request.param)
    yield request.param
    _C.set_cpu_backend(previous)
