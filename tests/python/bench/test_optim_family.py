import math
from functools import partial

import pytest
import torch

import pumice.optim
from pumice._cli._bench import optim
from pumice._cli._bench._case import Settings
from pumice._cli._bench._measure import measure

SMALL = Settings(small=True, skip_slow=True, repeats=2)
CASES = {case.name: case for case in optim.cases(SMALL)}
CLIPPING = CASES["clipping and AdamW, 16K weights"]


@pytest.mark.parametrize("name", CASES)
def test_pumice_and_torch_pass_the_check(name):
    ours, theirs, *_ = measure(CASES[name], SMALL)
    assert (ours.error, theirs.error) == (None, None)
    assert len(ours.samples) == len(theirs.samples) == 2


def test_the_parameter_list_is_distilgpt2s():
    shapes = optim._gpt2_shapes(768, 50257, 1024)
    assert (len(shapes), sum(map(math.prod, shapes))) == (76, 81_912_576)


@pytest.mark.parametrize(
    ("case", "fault"),
    [
        (CLIPPING, {"max_grad_norm": None}),
        (CASES["AdamW, 16K fp32 weights"], {"betas": (0.0, 0.999)}),
        (CASES["AdamW, 16K bf16 weights"], {"lr": 0.0}),
    ],
)
def test_the_check_catches_a_wrong_step(case, fault, monkeypatch):
    adamw = pumice.optim.AdamW
    monkeypatch.setattr(pumice.optim, "AdamW", lambda p, **options: adamw(p, **options | fault))
    (ours,) = measure(case, SMALL)
    assert "wrong result" in ours.error


def test_the_check_catches_a_muon_without_momentum(monkeypatch):
    monkeypatch.setattr(pumice.optim, "Muon", partial(pumice.optim.Muon, momentum=0))
    (ours,) = measure(CASES["Muon, a transformer layer of width 32"], SMALL)
    assert "wrong result" in ours.error


def test_torch_has_something_to_clip_at_every_repeat(monkeypatch):
    clip, norms = torch.nn.utils.clip_grad_norm_, []
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *a: norms.append(clip(*a)))
    measure(CLIPPING, SMALL)
    assert len(norms) > 3
    assert min(norms) > 10 * optim._MAX_NORM
