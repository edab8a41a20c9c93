import pytest

from pumice.compat._bitsandbytes.optim import GlobalOptimManager


@pytest.fixture(autouse=True)
def manager():
    instance = GlobalOptimManager.get_instance()
    yield instance
    instance.initialize()
