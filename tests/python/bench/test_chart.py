import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from pumice._cli._bench._case import Settings
from pumice._cli._bench._command import _select

TOOL = Path(__file__).parents[3] / "tools/bench_chart.py"


def draw(tmp_path, cases):
    (tmp_path / "report.json").write_text(json.dumps({"cases": cases}))
    command = [sys.executable, TOOL, tmp_path / "report.json", tmp_path / "chart.svg"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture
def cases():
    figures = {"speedup": 1.25, "best_peer": "peer", "matmul_share": None, "bandwidth_share": 0.5}
    selected = _select([], Settings(), only=())
    return [{"family": family, "case": case.name, **figures} for family, case in selected]


def test_every_family_is_drawn_at_both_sizes(tmp_path, cases):
    families = {each["family"] for each in cases}
    assert families == set(runpy.run_path(str(TOOL))["MAIN_CASES"])
    assert draw(tmp_path, cases).returncode == 0
    chart = (tmp_path / "chart.svg").read_text()
    assert chart.count("1.25x peer") == chart.count("50% of bandwidth") == 2 * len(families)


def test_a_partial_report_draws_nothing(tmp_path, cases):
    result = draw(tmp_path, [each for each in cases if each["family"] != "fp8"])
    assert "run `make bench`" in result.stderr
    assert not (tmp_path / "chart.svg").exists()
