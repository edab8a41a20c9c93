import pytest
import torch
from hypothesis import HealthCheck, settings

from pumice import _C

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

BACKENDS = _C.cpu_backends() + (["cuda"] if torch.cuda.is_available() else [])


@pytest.fixture(autouse=True)
def _fixed_draws():
    torch.manual_seed(0)


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Runs the test once on each back end. Put its tensors on `device`."""
    previous = _C.cpu_backend()
    if request.param != "cuda":
        _C.set_cpu_backend(request.param)
    yield request.param
    _C.set_cpu_backend(previous)


@pytest.fixture
def device(backend):
    return torch.device("cuda" if backend == "cuda" else "cpu")
