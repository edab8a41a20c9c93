import sys

import pytest
import torch

from pumice import _memory
from pumice._cli._bench._case import Trial
from pumice._cli._bench._memory import peak_bytes


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_that_the_pool_already_holds_is_counted():
    def fill():
        _memory.empty(torch.empty(0), [2**23]).zero_()

    fill()
    assert peak_bytes(Trial(fill, fill), "cpu") == pytest.approx(2**25, rel=0.2)
