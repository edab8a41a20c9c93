import pytest

from pumice._cli._bench import norm
from pumice._cli._bench._case import Settings
from pumice._cli._bench._measure import measure
from pumice.nn import functional

SMALL = Settings(small=True, skip_slow=True, repeats=2)
CASES = {case.name: case for case in norm.cases(SMALL)}


@pytest.mark.parametrize("name", CASES)
def test_pumice_and_torch_pass_the_check(name):
    ours, theirs, _ = measure(CASES[name], SMALL)
    assert (ours.error, theirs.error) == (None, None)
    assert len(ours.samples) == len(theirs.samples) == 2


def test_the_check_catches_a_wrong_norm(monkeypatch):
    monkeypatch.setattr(functional, "rms_norm", functional.layer_norm)
    (ours,) = measure(CASES["RMSNorm, bf16, 48 x 96"], SMALL)
    assert "wrong result" in ours.error
