import pytest

from pumice._cli._bench import layers
from pumice._cli._bench._case import Settings
from pumice._cli._bench._measure import measure
from pumice.nn import functional

SMALL = Settings(small=True, skip_slow=True, repeats=1, device="cpu")
CASES = {case.name: case for case in layers.cases(SMALL)}


@pytest.fixture(autouse=True)
def _no_memory_measure(monkeypatch):
    """It collects garbage, which takes far longer than these layers."""
    monkeypatch.setattr("pumice._cli._bench._measure.peak_bytes", lambda *_: None)


def case(start):
    return next(each for name, each in CASES.items() if name.startswith(start))


@pytest.mark.parametrize("name", CASES)
def test_pumice_and_torch_pass_the_check(name):
    contenders = [each for each in CASES[name].build() if each.name != "torch.compile"]
    assert len(contenders) >= 2
    for contender in contenders:
        contender.prepare().check()


@pytest.mark.parametrize(
    ("start", "function", "mistake"),
    [
        ("attention, bf16, padded", "attention", {"attn_mask": None}),
        ("attention, bf16, windowed", "attention", {"window": 7}),
        ("linear_cross_entropy, bf16", "linear_cross_entropy", {"label_smoothing": 0.1}),
        ("swiglu, bf16", "swiglu", {"activation": "gelu"}),
        ("rope, bf16", "rope", {"interleaved": True}),
    ],
)
def test_the_check_catches_a_wrong_layer(start, function, mistake, monkeypatch):
    right = getattr(functional, function)
    monkeypatch.setattr(functional, function, lambda *a, **options: right(*a, **options | mistake))
    (ours,) = measure(case(start), SMALL)
    assert "wrong result" in ours.error


def test_the_check_catches_a_wrong_gradient(monkeypatch):
    right = functional.linear
    monkeypatch.setattr(functional, "linear", lambda x, w: right(x, 2 * w - w.detach()))
    (ours,) = measure(case("linear, bf16"), SMALL)
    assert "wrong result" in ours.error
