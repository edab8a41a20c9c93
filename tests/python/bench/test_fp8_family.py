import pytest

from pumice import fp8
from pumice._cli._bench import fp8 as family
from pumice._cli._bench._case import Settings
from pumice._cli._bench._measure import measure

SMALL = Settings(small=True, skip_slow=True, repeats=2)
CASES = {case.name: case for case in family.cases(SMALL)}


@pytest.mark.parametrize("name", CASES)
def test_pumice_and_torch_pass_the_check(name):
    ours, theirs, *_ = measure(CASES[name], SMALL)
    assert (ours.error, theirs.error) == (None, None)
    assert len(ours.samples) == len(theirs.samples) == 2


def test_the_check_catches_an_optimizer_that_does_nothing(monkeypatch):
    monkeypatch.setattr(fp8.AdamW, "step", lambda self: None)
    (ours,) = measure(CASES["training step, 4 layers, width 64, 32 tokens"], SMALL)
    assert "wrong result" in ours.error


@pytest.mark.parametrize(
    ("speedups", "words"),
    [([0.5, 1.1, 0.9, 1.2, 1.3, 1.4], "from width 4096 on"), ([1.1] * 5 + [0.9], "does not beat")],
)
def test_the_sweep_names_the_width_from_which_fp8_wins(speedups, words):
    card = Settings(device="cuda")
    steps = [case.name for case in family.cases(card) if "width" in case.name]
    records = [{"case": n, "speedup": s} for n, s in zip(steps, speedups, strict=True)]
    assert words in family.conclusion(records, card)
