import torch

import pumice
from pumice import _C
from pumice._cli import main


def test_info_describes_the_running_installation(capsys):
    assert main(["info"]) == 0
    fields = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert fields["pumice"] == pumice.__version__
    assert fields["backend"] == _C.cpu_backend()
    assert fields["cuda"] == _C.cuda_status()
    assert "scalar" in fields["backends"]
    assert fields["threads"] == str(torch.get_num_threads())
