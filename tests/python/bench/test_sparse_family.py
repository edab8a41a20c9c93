import json

import numpy as np
import pytest
import torch

from pumice._bench import _scan, sparse
from pumice._bench._case import Settings, Trial
from pumice._bench._measure import measure
from pumice._bench._memory import peak_bytes
from pumice._cli import main
from pumice.sparse import functional

SMALL = Settings(small=True, skip_slow=True, repeats=1)


def test_the_report_on_a_given_scan(tmp_path, capsys):
    indices, shape = _scan.street_scan(small=True)
    np.savez(tmp_path / "scan.npz", coors=indices.numpy(), spatial_shape=shape)
    arguments = ["--scan", str(tmp_path / "scan.npz"), "--json", str(tmp_path / "report.json")]
    assert main(["bench", "sparse", "--small", "--repeats", "1", *arguments]) == 0
    assert "of dense matmul's" in capsys.readouterr().out
    forward, both, tenfold = json.loads((tmp_path / "report.json").read_text())["cases"]
    assert [peer["error"] for peer in forward["peers"] + both["peers"]] == [None] * 4
    assert tenfold["flops"] == 10 * forward["flops"]
    assert 2.9 < both["flops"] / forward["flops"] < 3


def test_the_check_catches_a_wrong_convolution(monkeypatch):
    right = functional.submanifold_conv
    monkeypatch.setattr(functional, "submanifold_conv", lambda x, w: right(x, w.flip(-1)))
    (ours,) = measure(next(sparse.cases(SMALL)), SMALL)
    assert "wrong result" in ours.error


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (None, "No such file"),
        ({"xyz": [[0.0, 0.0, 0.0]]}, "coors"),
        ({"coors": [[0, 1, 2, 40]], "spatial_shape": [40, 40, 40]}, "axis 2 of row 0"),
        ({"coors": [[0, 1, 2, 3]], "spatial_shape": [8, 40, 40]}, "shorter than 32"),
    ],
)
def test_a_bad_scan_is_refused(tmp_path, capsys, arrays, message):
    if arrays is not None:
        np.savez(tmp_path / "scan.npz", **arrays)
    assert main(["bench", "sparse", "--scan", str(tmp_path / "scan.npz")]) == 2
    assert message in capsys.readouterr().err


def test_peak_memory_sees_a_passing_allocation_and_no_earlier_one():
    torch.ones(50_000_000)
    peak = peak_bytes(Trial(lambda: torch.ones(10_000_000).sum(), lambda: None), "cpu")
    if peak is None:
        pytest.skip("this system does not report a process's peak")
    assert peak == pytest.approx(40e6, rel=0.2)
