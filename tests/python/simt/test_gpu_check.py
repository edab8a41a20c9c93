"""The GPU check must not pass where it has checked nothing."""

import importlib.util
import sys
from pathlib import Path

import pytest


@pytest.fixture
def tool(monkeypatch):
    path = Path(__file__).parents[3] / "tools/gpu_check.py"
    spec = importlib.util.spec_from_file_location("gpu_check", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setattr(module, "CARD_CHECK", Path("/bin/true"))
    return module


@pytest.fixture
def check(tool, tmp_path, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpu_check", "--out", str(tmp_path), *arguments])
        return tool.main(), (tmp_path / "report.md").read_text()

    return run


def test_a_part_fails_without_a_card(check, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, report = check("primitives")
    assert status == 1
    assert "| primitives | FAILED: no card was found |" in report
    assert "| tests | not run |" in report


def test_separate_calls_add_to_one_report_that_admits_a_rehearsal(check):
    check("--rehearse", "primitives")
    status, report = check("--rehearse", "memcheck-primitives")
    assert status == 0
    assert report.count("rehearsed without a card") == 2
    assert "passed" not in report


def test_a_sanitizer_that_finds_nothing_is_not_trusted(tool, check, tmp_path, monkeypatch):
    monkeypatch.setattr(tool, "FIND_CARD", "pass")
    (tmp_path / "compute-sanitizer").symlink_to("/bin/true")
    monkeypatch.setenv("PATH", str(tmp_path))
    status, report = check("racecheck-primitives")
    assert status == 1
    assert "missed a planted overrun" in report


def test_skipped_tests_are_not_a_pass(tool, check, tmp_path, monkeypatch):
    (tmp_path / "test_absent.py").write_text(
        "import pytest\n@pytest.mark.simt\ndef test_absent(): pytest.skip()\n"
    )
    monkeypatch.setattr(tool, "ROOT", tmp_path)  # which has no kernels, so all of it is collected
    status, report = check("--rehearse", "tests")
    assert status == 1
    assert "every test was skipped" in report


def test_a_part_is_stopped_at_its_deadline(tool, tmp_path, monkeypatch):
    monkeypatch.setattr(tool, "PART_SECONDS", 0.1)
    with pytest.raises(tool.PartFailedError, match="stopped after"):
        tool.Part("slow", tmp_path, rehearsal=True).run("sleep", "30")


def test_an_unknown_part_is_refused(check, capsys):
    with pytest.raises(SystemExit):
        check("mem")
    assert "choose from: build, primitives" in capsys.readouterr().err


def test_the_sparse_benchmark_gets_the_scan(tool, check, tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(tool.Part, "run", lambda _, *command: commands.append(command))
    (scan := tmp_path / "scan.npz").touch()
    check("--rehearse", "--scan", str(scan), "bench-sparse", "bench-norm")
    norm, sparse = commands
    assert sparse[sparse.index("--scan") + 1] == str(scan)
    assert "--scan" not in norm
    with pytest.raises(SystemExit):
        check("--scan", str(tmp_path / "absent.npz"))


def test_a_failing_conformance_run_fails_its_part(tool, check, tmp_path, monkeypatch):
    monkeypatch.setattr(tool, "CONFORMANCE", tmp_path / "run")
    assert "conformance-spconv" not in tool.all_parts()
    tool.CONFORMANCE.write_text("import sys; sys.exit(f'no {sys.argv[1]}')")
    status, report = check("--rehearse", "conformance")
    assert status == 1
    assert "no spconv" in report


def test_each_family_with_kernels_has_test_folders(tool):
    assert set(tool.TESTS) == {kernel.parent.name for kernel in tool.ROOT.glob("src/*/*_cuda.cu")}
    assert all((tool.ROOT / folder).is_dir() for each in tool.TESTS.values() for folder in each)
