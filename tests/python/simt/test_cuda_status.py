import re

import pytest
import torch

from pumice import _C


def test_status_is_one_line_that_names_the_build():
    built = r"built with CUDA \d+\.\d+ for [\w, -]+"
    devices = r"no driver|no usable device: .+|cuda:0 .+"
    assert re.fullmatch(f"not built|{built}; ({devices})", _C.cuda_status())


@pytest.mark.cuda
def test_status_names_the_card_that_torch_sees():
    assert f"cuda:0 {torch.cuda.get_device_name(0)} (sm_" in _C.cuda_status()


def test_the_fixture_selects_the_back_end(backend, device):
    assert backend == ("cuda" if device.type == "cuda" else _C.cpu_backend())
