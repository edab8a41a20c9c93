"""A pytest plugin that skips the files and tests that need an optional package which is missing.

The GPU check loads it, since a GPU machine may have no network to install them from.
"""

import importlib.util
from collections.abc import Generator
from typing import TypeVar

import pytest

# Any other module that cannot be found is a fault.
OPTIONAL = {
    "accelerate", "bitsandbytes", "deepspeed", "laspy", "lightning", "matplotlib", "ml_dtypes",
    "onnx", "onnxruntime", "onnxscript", "peft", "spconv", "timm", "tokenizers", "torchao", "tqdm",
    "transformers",
}  # fmt: skip
Report = TypeVar("Report", pytest.CollectReport, pytest.TestReport)


def skipped_if_missing(report: Report, call: pytest.CallInfo[object] | None) -> Report:
    error = call.excinfo.value if report.failed and call and call.excinfo else None
    while error is not None:
        name = error.name if isinstance(error, ModuleNotFoundError) else None
        package = (name or "").partition(".")[0]
        if package in OPTIONAL and importlib.util.find_spec(package) is None:
            report.outcome = "skipped"
            report.longrepr = (report.fspath, 0, f"needs {package}")
            break
        error = error.__cause__
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    report = yield
    return skipped_if_missing(report, getattr(report, "call", None))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    call: pytest.CallInfo[object],
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    return skipped_if_missing((yield), call)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """One line for each file and reason, which the GPU check gathers for its report."""
    reasons = {
        (report.fspath, report.longrepr[2].removeprefix("Skipped: "))
        for report in terminalreporter.stats.get("skipped", [])
    }
    for file, reason in sorted(reasons):
        terminalreporter.write_line(f"left out: {file}: {reason}")
