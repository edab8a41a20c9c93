"""The GPU check must not pass where it has checked nothing."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

import pumice


@pytest.fixture
def tool(monkeypatch):
    path = Path(__file__).parents[3] / "tools/gpu_check.py"
    spec = importlib.util.spec_from_file_location("gpu_check", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    monkeypatch.setattr(module, "CARD_CHECK", Path("/bin/true"))
    return module


@pytest.fixture
def _this_pumice(tool, tmp_path, monkeypatch):
    """The tool puts the checkout first on the path, and this Pumice may be an installed one."""
    monkeypatch.setattr(tool, "ROOT", tmp_path)
    (tmp_path / "python").symlink_to(Path(pumice.__file__).parents[1])


@pytest.fixture
def check(tool, tmp_path, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpu_check", "--out", str(tmp_path), *arguments])
        return tool.main(), (tmp_path / "report.md").read_text()

    return run


@pytest.mark.usefixtures("_this_pumice")
def test_a_part_fails_without_a_card(check, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, report = check("primitives")
    assert status == 1
    assert "| primitives | FAILED: no card was found |" in report
    assert "| tests-ops | not run |" in report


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


@pytest.fixture
def check_tests(tool, check, tmp_path, monkeypatch):
    """Runs some test files as the family `others`, on a machine without onnx."""

    def run(**bodies):
        (tmp_path / "conftest.py").write_text("import sys; sys.modules['onnx'] = None")
        for name, body in bodies.items():
            text = f"import pytest\npytestmark = pytest.mark.simt\n{body}\n"
            (tmp_path / f"test_{name}.py").write_text(text)
        monkeypatch.setattr(tool, "ROOT", tmp_path)
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
        return check("--rehearse", "tests-others")

    return run


def test_skipped_tests_are_not_a_pass(check_tests):
    status, report = check_tests(absent="def test_it(): pytest.skip()")
    assert status == 1
    assert "every test was skipped" in report


def test_the_report_names_the_tests_left_out(check_tests):
    status, report = check_tests(
        file="import onnx",
        body="def test_it(): import onnx",
        pair="def test_it(): pytest.skip('needs two cards')",
        rest="def test_it(): pass",
    )
    assert status == 0
    assert "- test_file.py: needs onnx (tests-others)" in report
    assert "- test_body.py: needs onnx (tests-others)" in report
    assert "- test_pair.py: needs two cards (tests-others)" in report


def test_a_missing_module_that_is_not_optional_fails(check_tests):
    status, report = check_tests(file="import mistyped", rest="def test_it(): pass")
    assert status == 1
    assert "Tests left out" not in report


@pytest.mark.usefixtures("_this_pumice")
def test_a_benchmark_without_its_packages_is_left_out(check, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['onnx'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    status, report = check("--rehearse", "bench-graph")
    assert status == 0
    assert "| bench-graph | left out: needs onnx" in report


def test_every_quick_test_is_in_one_family(tool, check, monkeypatch):
    chosen = []
    monkeypatch.setattr(tool, "pytest", lambda _, *options: chosen.append(options))
    check("side-stream")
    *families, others = (options[:-1] for options in chosen)
    assert list(others) == [f"--ignore={folder}" for each in families for folder in each]
    assert {options[-1] for options in chosen} == {"--side-stream"}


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
    assert "| conformance | left out: " in check("--rehearse", "primitives")[1]
    tool.CONFORMANCE.write_text("import sys; sys.exit(f'no {sys.argv[1]}')")
    (tmp_path / "upstream").mkdir()
    for suite in "spconv", "popart":
        (tmp_path / f"upstream/{suite}.py.txt").touch()
    monkeypatch.setitem(sys.modules, "onnx", None)
    status, report = check("--rehearse", "conformance")
    assert status == 1
    assert "no spconv" in report
    assert "| conformance-popart | left out: needs onnx |" in report


def test_each_family_with_kernels_has_test_folders(tool):
    source = tool.ROOT / "src"
    kernels = [*source.rglob("*_cuda.cu"), *source.rglob("*_rows.cpp")]
    assert set(tool.TESTS) == {kernel.relative_to(source).parts[0] for kernel in kernels}
    assert all((tool.ROOT / folder).is_dir() for each in tool.TESTS.values() for folder in each)
