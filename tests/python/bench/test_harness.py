import json
import sys
import time

import pytest
import torch

from pumice._cli import _bench, main
from pumice._cli._bench import _measure, _report
from pumice._cli._bench._case import Case, Contender, Settings, Trial, require_close

FAMILY = """
from pumice._cli._bench._case import Case, Contender, Trial

def cases(settings):
    def contenders(check):
        return lambda: [Contender("pumice", lambda: Trial(lambda: None, check))]
    yield Case("right", 8, contenders(lambda: None))
    yield Case("wrong", 8, contenders(lambda: 1 / 0))
"""


def contender(name, run=lambda: None, check=lambda: None, before=None, **options):
    return Contender(name, lambda: Trial(run, check, before), **options)


def measure(*contenders, **settings):
    return _measure.measure(Case("case", 1000, lambda: contenders), Settings(**settings))


@pytest.fixture
def clock(monkeypatch):
    """Replaces time, so that `clock(seconds)` is a call that takes exactly so long."""
    elapsed = []
    monkeypatch.setattr(time, "perf_counter", lambda: sum(elapsed))
    return lambda seconds: lambda: elapsed.append(seconds)


@pytest.fixture
def _toy_family(tmp_path, monkeypatch):
    (tmp_path / "toy.py").write_text(FAMILY)
    monkeypatch.setattr(_bench, "__path__", [*_bench.__path__, str(tmp_path)])
    yield
    sys.modules.pop("pumice._cli._bench.toy", None)


def test_ratios_come_from_medians(clock):
    outcomes = measure(
        contender("pumice", clock(0.01), before=clock(5)),
        contender("far", clock(0.08)),
        contender("near", clock(0.02)),
    )
    record = _report.summarize("toy", Case("case", 1000, list), outcomes, bandwidth=400_000)
    assert [peer["speedup"] for peer in record["peers"]] == pytest.approx([8, 2])
    assert (record["best_peer"], record["speedup"]) == ("near", pytest.approx(2))
    assert record["bandwidth_share"] == pytest.approx(0.25)
    assert "20.00 ms    2.00x best peer" in _report.format_case(record)


def test_fast_calls_are_batched_and_slow_ones_repeated_less(clock):
    fast, medium, slow = measure(
        *(contender("c", clock(seconds)) for seconds in (2**-14, 2**-7, 2.0)), repeats=9
    )
    assert (fast.calls, medium.calls, slow.calls) == (33, 1, 1)
    assert fast.median == 2**-14
    assert [len(outcome.samples) for outcome in (fast, medium, slow)] == [9, 9, 3]


def test_a_case_may_allow_its_contenders_more_time(clock):
    case = Case("case", 1000, lambda: [contender("slow", clock(2.0))], seconds=14)
    assert len(_measure.measure(case, Settings())[0].samples) == 7


def test_contenders_are_checked_first_and_then_alternate():
    log = []

    def logged(name):
        return contender(name, lambda: log.append(name), lambda: log.append("?"), lambda: None)

    measure(logged("a"), logged("b"), repeats=4)
    assert "".join(log) == "?aa?bb" + "baab" * 2


def test_absent_failing_and_skipped_peers_are_named():
    outcomes = measure(
        contender("pumice"),
        contender("absent", requires="a_package_that_is_not_installed"),
        contender("wrong", check=lambda: require_close(torch.zeros(3), torch.ones(3), 0.1)),
        contender("slow", slow=True),
        skip_slow=True,
        repeats=1,
    )
    record = _report.summarize("toy", Case("case", 1, list), outcomes, bandwidth=1)
    assert record["best_peer"] is None
    assert [" ".join(line.split()) for line in _report.format_case(record).splitlines()[2:]] == [
        "absent not installed",
        "wrong failed: ValueError: wrong result: relative error 1 exceeds 0.1",
        "slow skipped",
    ]


@pytest.mark.parametrize("actual", [torch.full((3,), torch.nan), torch.ones(1)])
def test_nan_and_other_shapes_are_not_close(actual):
    with pytest.raises(ValueError, match="wrong result"):
        require_close(actual, torch.ones(3), 0.1)


@pytest.mark.usefixtures("_toy_family")
def test_a_wrong_result_is_not_timed_and_fails_the_command(tmp_path):
    path = tmp_path / "report.json"
    assert main(["bench", "toy", "--small", "--repeats", "2", "--json", str(path)]) == 1
    report = json.loads(path.read_text())
    right, wrong = (case["pumice"] for case in report["cases"])
    assert len(right["samples"]) == 2
    assert (wrong["status"], wrong["samples"], wrong["median"]) == ("failed", [], None)
    assert report["environment"]["threads"] == torch.get_num_threads()
    assert main(["bench", "toy", "--small", "--only", "RIGHT"]) == 0


@pytest.mark.usefixtures("_toy_family")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["basalt"], "no family is called 'basalt'"),
        (["toy", "--only", "basalt"], "toy: right"),
        (["toy", "--json", "no/such/folder/report.json"], "no/such/folder is not a folder"),
        (["toy", "--json", "."], "not a regular file"),
        (["toy", "--device", "cuda"], "needs a GPU"),
    ],
)
def test_a_bad_request_is_refused_before_anything_runs(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["bench", *arguments]) == 2
    output = capsys.readouterr()
    assert message in output.err
    assert output.out == ""
