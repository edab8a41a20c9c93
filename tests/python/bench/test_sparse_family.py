import json

import numpy as np
import pytest
import torch

from pumice import _C
from pumice._cli import main
from pumice._cli._bench import _scan, _sparse_counts, _sparse_network, sparse
from pumice._cli._bench._case import Settings, Trial
from pumice._cli._bench._measure import measure
from pumice._cli._bench._memory import peak_bytes
from pumice.sparse import _maps, functional
from pumice.sparse._convolve import convolve
from pumice.sparse._window import Window
from sparse.conv_reference import random_tensor

SMALL = Settings(small=True, skip_slow=True, repeats=1)


def test_the_report_on_a_given_scan(tmp_path, capsys):
    indices, shape, _ = _scan.street_scan(small=True)
    np.savez(tmp_path / "scan.npz", coors=indices.numpy(), spatial_shape=shape)
    arguments = ["--scan", str(tmp_path / "scan.npz"), "--json", str(tmp_path / "report.json")]
    assert main(["bench", "sparse", "--small", "--repeats", "1", *arguments]) == 0
    printed = capsys.readouterr().out
    assert "of dense matmul's" in printed
    assert "implicit_gemm, unsorted" in printed
    report = json.loads((tmp_path / "report.json").read_text())
    forward, both, tenfold, step, autocast, inference, _ = report["cases"]
    issued = {name: row["output"] for name, row in report["counts"][0]["table"].items()}
    assert 1 < issued["pair_lists"] < issued["implicit_gemm, unsorted"]
    assert [peer["error"] for case in report["cases"] for peer in case["peers"]] == [None] * 9
    assert tenfold["flops"] == 10 * forward["flops"]
    assert 2.9 < both["flops"] / forward["flops"] < 3
    assert 2.9 * inference["flops"] < step["flops"] == autocast["flops"] < 3 * inference["flops"]


@pytest.mark.parametrize("name", ["backbone, fp32, t", "backbone, bf16", "backbone, fp32, i", "U-"])
def test_each_check_catches_mirrored_taps(monkeypatch, name):
    right = _C.sparse_conv
    monkeypatch.setattr(_C, "sparse_conv", lambda x, w, *rest: right(x, w.flip(2), *rest))
    (ours,) = measure(next(c for c in sparse.cases(SMALL) if c.name.startswith(name)), SMALL)
    assert "wrong result" in ours.error


def test_points_become_voxels(tmp_path):
    np.savez(tmp_path / "scan.npz", xyz=[[100, 5, 7], [700, 9, 9], [101, 5, 7]])
    indices, shape, _ = _scan.load_scan(str(tmp_path / "scan.npz"))
    assert (indices.tolist(), shape) == ([[0, 0, 0, 0], [0, 1, 2, 300]], (32, 32, 320))


def test_the_check_catches_a_wrong_convolution(monkeypatch):
    right = functional.submanifold_conv
    monkeypatch.setattr(functional, "submanifold_conv", lambda x, w, **_: right(x, w.flip(-1)))
    (ours,) = measure(next(sparse.cases(SMALL)), SMALL)
    assert "wrong result" in ours.error


def test_the_fp16_check_catches_a_weight_gradient_that_is_one_percent_off(monkeypatch):
    right = _C.sparse_conv_weight_gradient

    def wrong(input, grad_output, grad_weight, *route):
        right(input, grad_output, grad_weight, *route)
        grad_weight *= 0.99

    monkeypatch.setattr(_C, "sparse_conv_weight_gradient", wrong)
    (ours,) = measure(next(sparse.card_cases(lambda: _scan.street_scan(small=True))), SMALL)
    assert "wrong result" in ours.error


def test_the_cases_for_a_card_run_on_the_cpu():
    scan = _scan.street_scan(small=True)
    ran = {}
    for case in sparse.card_cases(lambda: scan):
        for contender in case.build():
            if contender.requires is None:
                trial = contender.prepare()
                trial.check()
                ran[case.name, contender.name] = trial
    assert len(ran) == 9

    # What is timed apart from the maps must build none.
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(_C, "sparse_link")
        patch.delattr(_C, "sparse_sort_by_mask")
        patch.delattr(_sparse_network, "find_pairs")
        kept = [trial for (name, _), trial in ran.items() if "kept maps" in name]
        assert len([trial.run() for trial in kept]) == 5
        with pytest.raises(AttributeError):
            ran["network, fp16, training step", "pumice"].run()


@pytest.mark.skipif("simt" not in _C.cpu_backends(), reason="needs the SIMT executor")
@pytest.mark.parametrize("backend", ["simt"], indirect=True)
@pytest.mark.parametrize(
    ("inputs", "outputs", "dtype", "kernel"),
    [
        (3, 72, torch.bfloat16, (3, 3)),
        (40, 8, torch.bfloat16, (1, 3)),
        (6, 5, torch.float32, (5, 5)),
    ],
)
@pytest.mark.parametrize("parts", [0, 1, 2])
def test_the_counts_are_what_the_kernels_issue(backend, parts, inputs, outputs, dtype, kernel):
    x = random_tensor((40, 50), 1, 700, inputs, dtype)
    map = _maps.submanifold_map(x._sites(), Window.of("test", 2, kernel, 1, 0, 1))
    features = x.features.requires_grad_()
    weight = torch.randn(outputs, *kernel, inputs, dtype=dtype, requires_grad=True)
    method = _sparse_counts.Method(list(_sparse_counts.ORDERS)[-1] if parts else None, parts or 1)

    def issued(work):
        before = _C.simt_multiplications()
        return work(), _C.simt_multiplications() - before

    algorithm = ["pair_lists", "implicit_gemm", "split_implicit_gemm"][parts]
    y, forward = issued(lambda: convolve(features, weight, None, map, algorithm=algorithm))
    assert forward == method.product(map, inputs, outputs, dtype)
    _, backward = issued(lambda: y.backward(y.detach()))
    for_input = method.product(map.inverted(), outputs, inputs, dtype)
    assert backward == for_input + method.weight_gradient(map, inputs, outputs, dtype)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (None, "No such file"),
        ({"points": [[0.0, 0.0, 0.0]]}, "coors"),
        ({"xyz": [[0.0, 0.0, 0.0]]}, "two distinct points"),
        ({"xyz": [[0.0, 0.0, 0.0], [1.0, np.nan, 1.0]]}, "finite"),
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
